"""Train on several seeds and evaluate each on unseen episodes. Other flags go to the training."""

import argparse
import shlex

from common import add_seed_flags, compare_flags, get_seeds


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    add_seed_flags(parser, default_count=20)
    parser.add_argument("--env", default="LunarLander-v3")  # the evaluation needs these two as well
    parser.add_argument("--env-kwargs", default="{}")
    options, flags = parser.parse_known_args()

    env_flags = ["--env", options.env, "--env-kwargs", options.env_kwargs]
    compare_flags({shlex.join(flags) or "The default": flags}, get_seeds(options), env_flags)


if __name__ == "__main__":
    main()
