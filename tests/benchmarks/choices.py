"""An ablation study: seeds of the real lander without each addition, on an equal step budget."""

import argparse

from common import add_seed_flags, compare_flags, get_seeds, ll


def format_plain_flags(*names):
    """The flags that give these hyperparameters plain's values."""
    return ll.format_arguments({name: getattr(ll.ALGORITHMS["plain"], name) for name in names})


ROWS = {
    "The default": [],
    "without the baseline": format_plain_flags("baseline"),
    "without the symmetry": format_plain_flags("mirror"),
    "without scaling": format_plain_flags("input_scale", "output_scale"),
    "without the initial bias": format_plain_flags("head_start", "last_layer_start"),
    "without scaled checkpoints": format_plain_flags("sharpness"),
    "with Adam's own β's and no decay": format_plain_flags("adam_betas", "decay_to"),
    "No additions": ["--algorithm", "plain"],
    "The handout as printed": ["--algorithm", "plain", "--discount-from", "start"],
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add_seed_flags(parser, default_count=4)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=ROWS, metavar="ROW")
    parser.add_argument("--steps", type=int, default=600_000, help="the budget of each run")
    options = parser.parse_args()

    rows = {row: [*ROWS[row], "--step-budget", options.steps] for row in options.rows}
    compare_flags(rows, get_seeds(options))


if __name__ == "__main__":
    main()
