"""Teach a small neural network to land Gym's Lunar Lander with REINFORCE.

Part I, the assignment, runs alone
    The handout     Eqs. 1-3, hyperparameters, sampling, returns, Eq. 4, Adam, the training loop
    Ours            a baseline, scaling, symmetry, initial weights, checkpoints
    run_assignment  trains, and writes ws.p
Part II, the program around it
    The actor-critic, settings, other environments, workers, files, --eval, --plot, the command line
"""

# ══ Part I: the assignment ════════════════════════════════════════════════════════════════════════

# TensorFlow is slow to load, so only the functions that need it import it.
import io
import itertools
import math
import os
import pickle
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from statistics import fmean
from typing import Annotated, Any, Literal, NamedTuple

import gymnasium as gym
import numpy as np
from pydantic import BaseModel, ConfigDict, Field, PositiveFloat

Array = np.ndarray[Any, Any]
Tensor = Any  # a TensorFlow tensor, or a NumPy array where either will do
Weights = list[Tensor]  # [W1, b1, W2, b2, W3, b3], with each W shaped (inputs, outputs)
Metrics = dict[str, Tensor]  # scalars that describe an update, by name
Env = gym.Env[Any, Any]

# ── The policy: Eqs. 1-3 ──────────────────────────────────────────────────────────────────────────


def compute_logits(weights: Weights, x: Tensor, backend: Any = np) -> Tensor:
    """The network, up to its softmax. `backend` is NumPy in rollouts, and keras.ops in updates.

    h1 = tanh(x @ W1 + b1)      (1)      x: (8,)      W1: (8, H1)
    h2 = tanh(h1 @ W2 + b2)     (2)     h1: (H1,)     W2: (H1, H2)
    logits = h2 @ W3 + b3               h2: (H2,)     W3: (H2, 4)

    Given a row of x for each of T steps, it returns a row of logits for each.
    """
    *hidden_layers, W3, b3 = weights

    h = x
    for W, b in itertools.batched(hidden_layers, 2, strict=True):
        h = backend.tanh(backend.dot(h, W) + b)

    return backend.dot(h, W3) + b3


def compute_log_probs(logits: Tensor, actions: Tensor) -> Tensor:
    """log π(A_t | S_t): the logarithm of Eq. 3, at each action that was taken.

    π = softmax(logits)     (3)     logits: (T, 4)     actions, result: (T,)
    """
    import tensorflow as tf

    log_policy = tf.nn.log_softmax(logits)  # log(softmax(logits)), without underflow
    return tf.reduce_sum(log_policy * tf.one_hot(actions, logits.shape[1]), axis=1)


def compute_entropy(logits: Tensor) -> Tensor:
    """-Σ_a π(a | S_t) log π(a | S_t), in nats.     logits: (T, 4)     result: (T,)"""
    import tensorflow as tf

    log_policy = tf.nn.log_softmax(logits)
    return -tf.reduce_sum(tf.exp(log_policy) * log_policy, axis=1)


# ── The handout's hyperparameters ─────────────────────────────────────────────────────────────────

LANDER = "LunarLander-v3"
MAX_UNITS = 1024
MAX_EPISODES = 10_000_000

type LayerSize = Annotated[int, Field(ge=1, le=MAX_UNITS)]
type PositiveCount = Annotated[int, Field(ge=1, le=MAX_EPISODES)]
type UnitInterval = Annotated[float, Field(ge=0, le=1)]


class HandoutHyperparameters(BaseModel):
    """What the handout leaves to us to choose. `Hyperparameters`, below, adds ours."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True
    )

    hidden: tuple[LayerSize, ...] = (32, 32)
    """Units in each hidden layer."""
    batch_size: Annotated[int, Field(ge=1, le=1000)] = 10
    """Episodes for each update."""
    gamma: UnitInterval = 0.995
    """The discount factor."""
    discount_from: Literal["step", "start"] = "step"
    """Discount by gamma^(k-t) from each `step`, or by gamma^k from the episode's `start`."""
    learning_rate: Annotated[float, Field(gt=0, le=1)] = 0.008
    """Adam's initial learning rate."""
    episodes: PositiveCount = 30_000
    """Stop after this many training episodes."""


# ── Sampling episodes ─────────────────────────────────────────────────────────────────────────────

TRAINING = 1  # the index of each purpose's block of episode seeds
VALIDATION = 2
EVALUATION = 3
SEED_BLOCK_SIZE = 2**29  # so that every seed fits in the 31 bits that any library accepts


class Episode(NamedTuple):
    """One episode of T steps: in observations[t], actions[t] earned rewards[t]."""

    observations: Array  # (T + 1, 8); the last is the final observation
    actions: Array  # (T,)
    rewards: Array  # (T,)
    terminated: bool  # False if the time limit truncated it

    @property
    def total_reward(self) -> float:
        """The episode return, undiscounted."""
        return float(self.rewards.sum())


def get_episode_seeds(seed: int, purpose: int) -> range:
    """Each purpose has its own block of seeds, so no run is evaluated on a training episode."""
    offset = int(np.random.default_rng(seed).integers(SEED_BLOCK_SIZE - 2 * MAX_EPISODES))
    return range(purpose * SEED_BLOCK_SIZE + offset, (purpose + 1) * SEED_BLOCK_SIZE)


def generate_gumbel_noise(seed: int | None, action_count: int) -> Iterator[Array]:
    """Endless rows such that argmax(logits + row) is an exact sample from Eq. 3's softmax."""
    [rng] = np.random.default_rng(seed).spawn(1)  # independent of the environment's generator
    while True:
        yield from rng.gumbel(size=(128, action_count)).astype(np.float32)  # in bulk, for speed


def collect_episode(env: Env, weights: Weights, seed: int, greedy: bool = False) -> Episode:
    """Roll out one episode, sampling each action from the policy unless `greedy`."""
    space: Any = env.action_space
    noise = itertools.repeat(0) if greedy else generate_gumbel_noise(seed, space.n)

    observation, _ = env.reset(seed=seed)
    observations = [np.array(observation, np.float32)]
    actions = []
    rewards = []

    terminated = truncated = False
    while not (terminated or truncated):
        logits = compute_logits(weights, observations[-1])
        action = int((logits + next(noise)).argmax())  # a sample from softmax(logits)
        observation, reward, terminated, truncated, _ = env.step(action)

        observations.append(np.array(observation, np.float32))
        actions.append(action)
        rewards.append(float(reward))

    return Episode(np.array(observations), np.array(actions), np.array(rewards), bool(terminated))


class RolloutCollector:
    """Collects episodes from an environment, and counts their steps."""

    def __init__(self, env: Env) -> None:
        self.env = env
        self.step_count = 0

    def collect_rollouts(self, weights: Weights, seeds: Sequence[int]) -> list[Episode]:
        """One episode for each seed."""
        episodes = [collect_episode(self.env, weights, seed) for seed in seeds]
        self.step_count += sum(len(episode.actions) for episode in episodes)
        return episodes


def concatenate_steps(batch: list[Episode]) -> tuple[Array, Array]:
    """The observation and the action of every step in a batch: (T, 8) and (T,)."""
    observations = np.concatenate([episode.observations[:-1] for episode in batch])
    actions = np.concatenate([episode.actions for episode in batch])
    return observations, actions


# ── Returns, and their normalization ──────────────────────────────────────────────────────────────


def compute_discounted_returns(rewards: Array, gamma: float, discount_from: str = "step") -> Array:
    """Eq. 4's inner sum, for every t.

    G_t = Σ_{k≥t} γ^(k-t) r_k      rewards, result: (T,)

    Discounted from the start, as the handout prints it, γ^k replaces γ^(k-t).
    """
    returns = np.zeros(len(rewards))
    future_return = 0.0
    for t in reversed(range(len(rewards))):
        future_return = rewards[t] + gamma * future_return
        returns[t] = future_return

    if discount_from == "start":
        returns *= gamma ** np.arange(len(rewards))
    return returns


def normalize_values(values: Array) -> Array:
    """The handout's trick: subtract the mean, and divide by the standard deviation."""
    if np.ptp(values) <= 1e-9 * abs(values[0]):
        return np.zeros(len(values))  # equal returns favor no action

    return np.asarray((values - values.mean()) / values.std())


# ── The gradient: Eq. 4 ───────────────────────────────────────────────────────────────────────────


class Reinforce:
    """The assignment's algorithm: one Adam step along Eq. 4 for each batch."""

    def __init__(self, weights: Weights, hyper: Hyperparameters) -> None:
        import tensorflow as tf

        self.hyper = hyper
        self.policy = Network(weights, hyper)
        self.baseline = LinearBaseline(hyper)  # ours

        # With T left open, one graph serves every batch.
        signature = [
            tf.TensorSpec((None, len(hyper.input_scale))),  # observations
            tf.TensorSpec((None,), tf.int64),  # actions
            tf.TensorSpec((None,)),  # advantages
            tf.TensorSpec(()),  # episode_count
        ]
        variables = self.policy.variables
        self.train_step = build_train_step(self.compute_loss, signature, variables, hyper)

    def compute_loss(
        self, observations: Tensor, actions: Tensor, advantages: Tensor, episode_count: Tensor
    ) -> Metrics:
        """The loss whose gradient is minus Eq. 4, so that minimizing it maximizes the return.

        ∇L = 1/N Σ_episodes Σ_t ∇log π(A_t | S_t) · advantage_t      (4)

        The N = `episode_count` episodes are concatenated into T steps.    actions, advantages: (T,)
        """
        import tensorflow as tf

        logits = self.policy(observations)
        log_probs = compute_log_probs(logits, actions)
        entropy = compute_entropy(logits)

        loss = -tf.reduce_sum(log_probs * advantages) / episode_count
        return {"loss": loss, "entropy": tf.reduce_mean(entropy)}

    def compute_advantages(self, batch: list[Episode]) -> tuple[Array, Metrics]:
        """What multiplies each ∇log π in Eq. 4: the returns, normalized within each episode."""
        hyper = self.hyper
        returns = [
            compute_discounted_returns(episode.rewards, hyper.gamma, hyper.discount_from)
            for episode in batch
        ]

        metrics = {}
        if hyper.baseline:  # ours
            baselines = self.baseline.fit_predict(batch, returns)
            metrics["explained_variance"] = compute_explained_variance(baselines, returns)
            returns = [G - b for G, b in zip(returns, baselines, strict=True)]

        return np.concatenate([normalize_values(G) for G in returns]), metrics

    def update(self, batch: list[Episode]) -> Metrics:
        """Learn from one batch."""
        observations, actions = concatenate_steps(batch)
        advantages, metrics = self.compute_advantages(batch)

        return metrics | self.train_step(observations, actions, np.float32(advantages), len(batch))


# ── Adam, in TensorFlow ───────────────────────────────────────────────────────────────────────────


class Network:
    """Eqs. 1-3 as TensorFlow variables, for Adam to train."""

    def __init__(self, weights: Weights, hyper: Hyperparameters) -> None:
        import tensorflow as tf

        self.hyper = hyper
        self.variables = [tf.Variable(array) for array in unfold_scales(weights, hyper)]

    def __call__(self, observations: Tensor) -> Tensor:
        """The differentiable logits, (T, 4), for T observations."""
        import keras

        observations = keras.ops.convert_to_tensor(observations)

        # Ours: the symmetry and the scales. `get_weights` folds both into ordinary weights.
        weights = symmetrize_weights(self.variables) if self.hyper.mirror else self.variables
        x = normalize_inputs(observations, self.hyper)
        return compute_logits(weights, x, keras.ops) * self.hyper.output_scale

    def get_weights(self) -> Weights:
        """The network as NumPy arrays for raw observations, ready to roll out or to save."""
        weights = [variable.numpy() for variable in self.variables]
        if self.hyper.mirror:
            weights = symmetrize_weights(weights)

        return fold_scales(weights, self.hyper)


def build_train_step(
    compute_loss: Callable[..., Metrics],
    signature: list[Any],
    variables: Weights,
    hyper: Hyperparameters,
) -> Callable[..., Metrics]:
    """A graph that takes one Adam step down compute_loss(...)["loss"], and returns the metrics."""
    import keras
    import tensorflow as tf

    # The learning rate decays linearly, which damps the oscillation that the handout warns of.
    schedule = keras.optimizers.schedules.PolynomialDecay(
        hyper.learning_rate, hyper.decay_steps, hyper.learning_rate * hyper.decay_to
    )
    optimizer = keras.optimizers.Adam(schedule, *hyper.adam_betas)
    optimizer.build(variables)

    def train_step(*batch: Tensor) -> Metrics:
        with tf.GradientTape() as tape:
            metrics = compute_loss(*batch)
        gradients = tape.gradient(metrics["loss"], variables)

        metrics["gradient_norm"] = tf.linalg.global_norm(gradients)
        metrics["learning_rate"] = optimizer.learning_rate
        optimizer.apply(gradients, variables)
        return metrics

    # Tracing once, here, spares each call the search for a graph that fits its arguments.
    function = tf.function(train_step, autograph=False)
    graph: Callable[..., Metrics] = function.get_concrete_function(*signature)
    return graph


# ── The training loop ─────────────────────────────────────────────────────────────────────────────

MEAN_WINDOW = 100  # episodes in the training mean, as in Gym's definition of "solved"


def learn(learner: Any, collector: RolloutCollector, history: History, seed: int) -> Checkpoint:
    """Collect a batch, update, repeat, and return the best checkpoint.

    `learner` is a Reinforce, or anything else with its `hyper`, `policy` and `update`.
    """
    hyper = learner.hyper
    training_seeds = get_episode_seeds(seed, TRAINING)[: hyper.episodes]
    checkpoint = history.best

    for seeds in itertools.batched(training_seeds, hyper.batch_size, strict=False):
        weights = learner.policy.get_weights()
        batch = collector.collect_rollouts(weights, seeds)
        metrics = learner.update(batch)
        history.record_update(weights, batch, metrics)

        # Returns rise and fall, so the handout suggests keeping the best weights, not the last.
        episode_count = len(history.returns)
        is_last = episode_count == hyper.episodes or collector.step_count >= hyper.step_budget
        if is_last or episode_count - checkpoint.episode >= hyper.validate_every:
            checkpoint = create_checkpoint(history, collector, hyper, seed)
            history.best = max(history.best, checkpoint, key=get_mean_return)
            history.report_checkpoint(checkpoint)

        if is_last or history.best.mean_return >= hyper.stop_at:
            break

    # Ours: a run that ends early may still have been improving, and has not yet tried scaling.
    if not history.best.is_validated:
        last = Checkpoint(learner.policy.get_weights(), episode_count)
        history.best = run_final_comparison([history.best, last], collector, hyper, seed)
        history.report_checkpoint(history.best)

    return history.best


class History:
    """What training has produced so far. Part II extends it to write log files."""

    def __init__(self) -> None:
        self.returns: list[float] = []  # of every training episode
        self.recent_weights: deque[Weights] = deque(maxlen=MEAN_WINDOW)  # one for each episode
        self.best = Checkpoint([], episode=0)

    @property
    def training_mean(self) -> float:
        """The mean return that the recent weights earned."""
        return fmean(self.returns[-MEAN_WINDOW:])

    def record_update(self, weights: Weights, batch: list[Episode], metrics: Metrics) -> None:
        """Record the episodes that `weights` collected."""
        self.returns += [episode.total_reward for episode in batch]
        self.recent_weights += [weights] * len(batch)

    def report_checkpoint(self, checkpoint: Checkpoint) -> None:
        """Print a line of progress."""
        print(
            f"Episode {len(self.returns):,}: training mean {self.training_mean:.1f},"
            f" checkpoint {checkpoint.mean_return:.1f}, best {self.best.mean_return:.1f}"
        )


# ── Ours: more hyperparameters ────────────────────────────────────────────────────────────────────

type DecayRate = Annotated[float, Field(ge=0, lt=1)]


class Hyperparameters(HandoutHyperparameters):
    """The handout's and ours. tests/benchmarks/choices.py measures what each addition is worth."""

    # Adam
    decay_to: UnitInterval = 0.35
    """The final learning rate, as a fraction of the initial one."""
    decay_steps: PositiveCount = 150
    """Optimizer steps from the initial learning rate to the final one."""
    adam_betas: tuple[DecayRate, DecayRate] = (0.4, 0.99)
    """Adam's beta_1 and beta_2: decay rates of the first and second moments."""

    # The baseline
    baseline: bool = True
    """Subtract a least-squares baseline from the returns."""
    baseline_episodes: Annotated[int, Field(ge=10, le=1000)] = 30
    """Recent episodes that the baseline is fitted on, rounded up to whole batches."""

    # Scaling and symmetry
    input_scale: tuple[PositiveFloat, ...] = (10, 2, 3.5, 6, 6, 7, 0.2, 0.2)
    """Multiplies each input: x, y, their velocities, the angle, its velocity and the two legs."""
    input_centre: tuple[float, ...] = (0, 0, 0, 0, 0, 0, 0, 0)
    """Is subtracted from each input before it is scaled."""
    output_scale: PositiveFloat = 3.5
    """Multiplies the output layer's learning rate. It does not change the initial logits."""
    mirror: bool = True
    """Symmetrize the lander's policy under left-right reflection."""

    # Initial weights
    head_start: tuple[float, ...] = (2.2, 0, 0.7, 0)
    """The initial output bias: do nothing, fire left, fire main, fire right."""
    last_layer_start: PositiveFloat = 0.25
    """The gain of the initial output weights: small, so that the initial bias dominates."""

    # Checkpoints and early stopping
    validate_every: PositiveCount = 100
    """Training episodes between checkpoints."""
    validate_above: float = 230
    """Validate a checkpoint once the training mean reaches this, or stop_at if that is lower."""
    validation_episodes: PositiveCount = 150
    """Episodes in a full validation: enough to reveal a policy that seldom crashes."""
    abandon_below: float = 270
    """End a validation early if its running mean is under both this and stop_at."""
    sharpness: PositiveFloat = 10
    """An inverse temperature: multiplies a checkpoint's logits, if that scores higher."""
    stop_at: float = 274
    """Stop once a checkpoint's validation mean reaches this."""
    step_budget: PositiveFloat = 4_000_000
    """Stop after this many environment steps."""


# ── Ours: a baseline. Subtracting the expected return reduces the gradient's variance ─────────────

MAX_PAIRED_INPUTS = 8  # all of the lander's; the number of pairs grows quadratically


class LinearBaseline:
    """Predicts G_t by least squares on recent episodes (after Duan et al., 2016)."""

    def __init__(self, hyper: Hyperparameters) -> None:
        self.hyper = hyper
        self.input_pairs = np.triu_indices(min(len(hyper.input_scale), MAX_PAIRED_INPUTS))

        # The normal equations, (XᵀX) w = Xᵀ G, are sums with one term for each batch.
        batch_count = math.ceil(hyper.baseline_episodes / hyper.batch_size)
        self.gram_matrices: deque[Any] = deque(maxlen=batch_count)
        self.moment_vectors: deque[Any] = deque(maxlen=batch_count)

    def compute_features(self, observations: Array) -> Array:
        """Each input, its magnitude, each product of two inputs, and a cubic in time: (T, 56)."""
        x = normalize_inputs(observations, self.hyper)
        time_powers = np.vander(np.arange(len(x)) / 300, 4)  # a landing takes about 300 steps

        first, second = self.input_pairs
        products = x[:, first] * x[:, second]
        return np.hstack([x, np.abs(x), products, time_powers])

    def fit_predict(self, batch: list[Episode], returns: list[Array]) -> list[Array]:
        """Add the batch to the fit, and return the predictions, (T,), for each episode."""
        features = [self.compute_features(episode.observations[:-1]) for episode in batch]
        self.gram_matrices.append(sum(X.T @ X for X in features))
        self.moment_vectors.append(sum(X.T @ G for X, G in zip(features, returns, strict=True)))

        # Some features repeat others, as |x| does if x >= 0. A small ridge makes the fit unique.
        gram_matrix = sum(self.gram_matrices)
        ridge = 1e-9 * np.diag(np.diag(gram_matrix) + 1)
        coefficients = np.linalg.solve(gram_matrix + ridge, sum(self.moment_vectors))
        return [X @ coefficients for X in features]


def compute_explained_variance(predictions: Sequence[Array], targets: Sequence[Array]) -> float:
    """1 - Var(target - prediction) / Var(target), over episodes. A perfect prediction gives 1."""
    target = np.concatenate(targets)
    residual = target - np.concatenate(predictions)
    return float(1 - residual.var() / target.var()) if target.var() else math.nan


# ── Ours: scaling. Adam moves all variables equally fast, so a scale acts as a learning rate ──────


def normalize_inputs(observations: Tensor, hyper: Hyperparameters) -> Tensor:
    """x = (observation - input_centre) * input_scale"""
    return (observations - np.array(hyper.input_centre, float)) * np.array(hyper.input_scale)


def scale_logits(weights: Weights, factor: float) -> Weights:
    """Multiply the logits by `factor`. Above 1, the likeliest action becomes likelier."""
    *hidden_layers, W3, b3 = weights
    return [*hidden_layers, W3 * factor, b3 * factor]


def fold_input_normalization(weights: Weights, scale: Any, centre: Any) -> Weights:
    """Weights that compute from x what these compute from (x - centre) * scale."""
    W1, b1, *later_layers = weights
    W1 = W1 * np.reshape(scale, (-1, 1))
    b1 = b1 - centre @ W1
    return [np.asarray(array, np.float32) for array in [W1, b1, *later_layers]]


def fold_scales(variables: Weights, hyper: Hyperparameters) -> Weights:
    """The weights for raw observations that compute what a Network's variables do."""
    weights = scale_logits(variables, hyper.output_scale)
    return fold_input_normalization(weights, hyper.input_scale, hyper.input_centre)


def unfold_scales(weights: Weights, hyper: Hyperparameters) -> Weights:
    """The inverse of `fold_scales`."""
    scale = np.array(hyper.input_scale)
    variables = fold_input_normalization(weights, 1 / scale, -scale * hyper.input_centre)
    return scale_logits(variables, 1 / hyper.output_scale)


# ── Ours: symmetry. What the lander learns on one side of the pad holds on the other ──────────────

# A reflection negates x, the angle and their velocities, and swaps the legs.
REFLECTION_SIGNS = np.array([-1, 1, -1, 1, -1, -1, 1, 1], np.float32)
REFLECT_INPUTS = np.diag(REFLECTION_SIGNS)[[0, 1, 2, 3, 4, 5, 7, 6]]


def get_output_reflection(output_count: int) -> Array:
    """The matrix that takes output i to -i, modulo `output_count`. It swaps the side engines."""
    return np.eye(output_count, dtype=np.float32)[-np.arange(output_count)]


def symmetrize_weights(weights: Weights) -> Weights:
    """Average a network with its reflection, in which each hidden layer's units are reversed."""
    W1, b1, *middle_layers, W3, b3 = weights
    reflect_outputs = get_output_reflection(b3.shape[0])

    reflection = [REFLECT_INPUTS @ W1[:, ::-1], b1[::-1]]
    for W, b in itertools.batched(middle_layers, 2, strict=True):
        reflection += [W[::-1, ::-1], b[::-1]]
    reflection += [W3[::-1] @ reflect_outputs, (b3[None] @ reflect_outputs)[0]]

    return [(array + other) / 2 for array, other in zip(weights, reflection, strict=True)]


# ── Ours: initial weights ─────────────────────────────────────────────────────────────────────────


def sample_initial_weights(rng: np.random.Generator, hyper: Hyperparameters) -> Weights:
    """Glorot initialization, with a small output layer whose bias is `head_start`."""
    sizes = [len(hyper.input_scale), *hyper.hidden, len(hyper.head_start)]

    weights = []
    for fan_in, fan_out in itertools.pairwise(sizes):
        std = math.sqrt(2 / (fan_in + fan_out))
        weights += [rng.normal(0, std, (fan_in, fan_out)), np.zeros(fan_out)]

    if hyper.mirror:  # averaging halves the variance, so restore it
        weights = [array * math.sqrt(2) for array in symmetrize_weights(weights)]

    weights[-2] *= hyper.last_layer_start
    weights[-1] += hyper.head_start
    return fold_input_normalization(weights, hyper.input_scale, hyper.input_centre)


# ── Ours: checkpoints, which are averaged, scaled and validated ───────────────────────────────────

SHORT_VALIDATION_EPISODES = 30
MAX_LOGIT = 79  # a grader's exp(logit) overflows float32 at 88


class Checkpoint(NamedTuple):
    """Weights that might be the ones to save."""

    weights: Weights
    episode: int  # how many training episodes came before them
    mean_return: float = -math.inf  # in validation if `is_validated`, and otherwise in training
    is_validated: bool = False


def get_mean_return(checkpoint: Checkpoint) -> float:
    """The key by which checkpoints are ranked."""
    return checkpoint.mean_return


def create_checkpoint(
    history: History, collector: RolloutCollector, hyper: Hyperparameters, seed: int
) -> Checkpoint:
    """The average of the recent weights. It has their training mean, until that is high."""
    layers = zip(*history.recent_weights, strict=True)
    average = [sum(arrays) / len(arrays) for arrays in layers]

    unscaled = Checkpoint(limit_logits(average), len(history.returns), history.training_mean)
    if unscaled.mean_return < min(hyper.validate_above, hyper.stop_at):
        return unscaled

    seeds = get_episode_seeds(seed, VALIDATION)[: hyper.validation_episodes]
    min_mean = min(hyper.abandon_below, hyper.stop_at)
    scaled = scale_checkpoint(unscaled, hyper.sharpness)
    scaled = validate_checkpoint(scaled, collector, seeds, min_mean)

    is_beaten = max(scaled.mean_return, history.best.mean_return) > unscaled.mean_return
    if is_beaten or hyper.sharpness == 1:
        return scaled  # the unscaled weights are not worth a validation

    # Scaling may have done harm, as it does to a policy that must stay stochastic.
    unscaled = validate_checkpoint(unscaled, collector, seeds, min_mean)
    return max(unscaled, scaled, key=get_mean_return)


def run_final_comparison(
    checkpoints: list[Checkpoint], collector: RolloutCollector, hyper: Hyperparameters, seed: int
) -> Checkpoint:
    """The best of these checkpoints, each unscaled and scaled, in a short validation."""
    factors = dict.fromkeys([1, hyper.sharpness])
    variants = [scale_checkpoint(each, factor) for each in checkpoints for factor in factors]

    seeds = get_episode_seeds(seed, VALIDATION)[:SHORT_VALIDATION_EPISODES]
    return select_checkpoint(variants, collector, seeds)


def select_checkpoint(
    checkpoints: list[Checkpoint], collector: RolloutCollector, seeds: Sequence[int]
) -> Checkpoint:
    """Validate each checkpoint on the same episodes, and return the best. The first wins a tie."""
    validated = [validate_checkpoint(checkpoint, collector, seeds) for checkpoint in checkpoints]
    return max(validated, key=get_mean_return)


def validate_checkpoint(
    checkpoint: Checkpoint,
    collector: RolloutCollector,
    seeds: Sequence[int],
    min_mean: float = -math.inf,
) -> Checkpoint:
    """Score a checkpoint on these episodes. To save steps, stop once it falls under `min_mean`."""
    returns = []
    for chunk in itertools.batched(seeds, SHORT_VALIDATION_EPISODES, strict=False):
        episodes = collector.collect_rollouts(checkpoint.weights, chunk)
        returns += [episode.total_reward for episode in episodes]
        if fmean(returns) < min_mean:
            break

    return checkpoint._replace(mean_return=fmean(returns), is_validated=True)


def scale_checkpoint(checkpoint: Checkpoint, factor: float) -> Checkpoint:
    """A copy whose logits are multiplied by up to `factor`. It has no score until it is validated.

    With larger logits the policy still samples, but it drops the exploratory engine bursts that
    keep a landed lander from coming to rest.
    """
    weights = limit_logits(scale_logits(checkpoint.weights, factor))
    return Checkpoint(weights, checkpoint.episode)


def limit_logits(weights: Weights) -> Weights:
    """Scale the logits down, if need be, so that with tanh layers none can pass MAX_LOGIT.

    An unbounded activation, such as ReLU, has no such guarantee.
    """
    *_, W3, b3 = weights
    bounds = np.abs(W3).sum(axis=0) + np.abs(b3)  # since |tanh| <= 1
    return scale_logits(weights, MAX_LOGIT / max(MAX_LOGIT, float(bounds.max())))


# ── Running the assignment ────────────────────────────────────────────────────────────────────────

TENSORFLOW_VARIABLES = {
    "TF_CPP_MIN_LOG_LEVEL": "2",  # errors only
    "TF_ENABLE_ONEDNN_OPTS": "0",  # verbose, and no faster at this size
    "TF_USE_LEGACY_KERAS": "0",
    "KERAS_BACKEND": "tensorflow",
    "KERAS_NNX_ENABLED": "0",
    "KERAS_HOME": os.devnull,  # so that no keras.json is read or written
}


def pickle_weights(weights: Weights) -> bytes:
    """The course tester's format, which Python 2 or 3 with NumPy 1 or 2 can read."""
    buffer = io.BytesIO()
    pickler = pickle.Pickler(buffer, protocol=2)

    # NumPy's own reducer names a private module, which NumPy 1 does not have.
    pickler.dispatch_table = {np.ndarray: lambda array: (np.array, (array.tolist(), "float32"))}
    pickler.dump(list(weights))
    return buffer.getvalue()


def run_assignment(seed: int = 0) -> None:
    """Train the lander in this process, print the progress, and write the best weights to ws.p."""
    os.environ.update(TENSORFLOW_VARIABLES)

    hyper = Hyperparameters()
    initial_weights = sample_initial_weights(np.random.default_rng(seed), hyper)
    collector = RolloutCollector(gym.make(LANDER))
    best = learn(Reinforce(initial_weights, hyper), collector, History(), seed)

    Path("ws.p").write_bytes(pickle_weights(best.weights))
    print(f"Wrote ws.p: the weights after {best.episode:,} episodes, with {best.mean_return:.1f}")


# ══ Part II: the program ══════════════════════════════════════════════════════════════════════════

# Part I imports only what it needs, so that it can be handed in alone.
# ruff: noqa: E402
import argparse
import ast
import atexit
import csv
import dataclasses
import functools
import gc
import glob
import importlib
import json
import multiprocessing
import random
import re
import shlex
import shutil
import signal
import sys
import tempfile
import textwrap
import threading
import time
import traceback
import uuid
import warnings
import zlib
from collections import Counter
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import (
    ExitStack,
    chdir,
    closing,
    contextmanager,
    nullcontext,
    redirect_stdout,
    suppress,
)
from dataclasses import dataclass
from statistics import median
from typing import NotRequired, Self, TextIO, TypedDict, final

import cloudpickle
import loky
import pydantic
from gymnasium.envs.registration import EnvSpec, load_env_creator
from pydantic import FiniteFloat, NonNegativeFloat, NonNegativeInt
from tabulate import tabulate
from threadpoolctl import threadpool_limits
from tqdm import tqdm

# ── The algorithms ────────────────────────────────────────────────────────────────────────────────


class ProgramHyperparameters(Hyperparameters):
    """Part I's hyperparameters, and those that only Part II uses. Each is a command-line flag."""

    start_draws: PositiveCount = 50
    """The most times to sample initial weights, until the first batch's returns differ."""
    resumed_spread: PositiveFloat = 2.5
    """Scale resumed logits down to this standard deviation, to restore exploration."""

    ppo_lambda: UnitInterval = 0.95
    """GAE's lambda: 0 gives the one-step TD error, and 1 the Monte Carlo return."""
    ppo_clip: Annotated[float, Field(gt=0, le=1)] = 0.25
    """The probability ratio is clipped to within this of 1."""
    ppo_entropy: NonNegativeFloat = 0.003
    """The coefficient of the entropy bonus."""
    ppo_passes: PositiveCount = 5
    """PPO's epochs over each batch."""
    ppo_minibatches: PositiveCount = 8
    """Minibatches in each epoch."""
    ppo_critic_hidden: Annotated[tuple[LayerSize, ...], Field(min_length=1)] = (64, 64)
    """Units in each of the critic's hidden layers."""
    ppo_critic_scale: PositiveFloat = 0.5
    """Multiplies the learning rate of the critic's output layer."""


HIDDEN_LAYER_COUNT = len(Hyperparameters().hidden)
ALGORITHMS = {
    "reinforce": ProgramHyperparameters(),
    "plain": ProgramHyperparameters(  # the handout's values, and none of the additions
        hidden=(15,) * HIDDEN_LAYER_COUNT,
        gamma=0.99,
        learning_rate=0.005,
        decay_to=1,
        adam_betas=(0.9, 0.999),
        baseline=False,
        mirror=False,
        input_scale=(1,) * 8,
        output_scale=1,
        head_start=(0,) * 4,
        last_layer_start=1,
        validate_every=50,  # its policy rises and collapses quickly,
        validate_above=100,  # and its training mean seldom reaches the default's threshold
        sharpness=1,
    ),
    "actor-critic": ProgramHyperparameters(
        learning_rate=0.003,
        decay_to=0.1,
        decay_steps=12_000,
        adam_betas=(0.8, 0.99),
        baseline=False,
        input_scale=(12, 3, 3, 6, 6, 4.5, 0.5, 0.5),
        output_scale=2,
        head_start=(2.2, 0, 0.8, 0),
        validate_above=285,  # it keeps improving, so earlier validations would only cost steps
        sharpness=3,
        step_budget=900_000,
    ).model_copy(update={"stop_at": math.inf}),
}


# ── Beyond the assignment: an actor-critic (PPO) ──────────────────────────────────────────────────

EPOCH_STEPS_PER_EPISODE = 200  # a hovering lander's further steps cost time and teach little


def compute_gae(episode: Episode, values: Array, gamma: float, gae_lambda: float) -> Array:
    """Generalized advantage estimates, (T,), from the critic's `values`, (T + 1,)."""
    # A terminal state has no value. After truncation, bootstrap from the critic.
    next_values = np.append(values[1:-1], 0 if episode.terminated else values[-1])
    td_errors = episode.rewards + gamma * next_values - values[:-1]
    return compute_discounted_returns(td_errors, gamma * gae_lambda)


def compute_clipped_objective(ratio: Tensor, advantages: Tensor, clip_range: float) -> Tensor:
    """PPO's objective for each step. It has no gradient once `ratio` has improved far enough."""
    import tensorflow as tf

    clipped_ratio = tf.clip_by_value(ratio, 1 - clip_range, 1 + clip_range)
    return tf.minimum(ratio * advantages, clipped_ratio * advantages)


class ActorCritic:
    """PPO: a second network learns the expected return, and each batch is used several times."""

    def __init__(self, weights: Weights, hyper: ProgramHyperparameters) -> None:
        import tensorflow as tf

        self.hyper = hyper
        self.rng = np.random.default_rng(0)  # runs differ by their policy and their episodes
        self.return_scale = 0.0  # the unit of the critic's output, so that any reward scale works

        critic_values = {
            "hidden": hyper.ppo_critic_hidden,
            "output_scale": hyper.ppo_critic_scale,
            "head_start": (0,),
        }
        critic_hyper = hyper.model_copy(update=critic_values)
        self.critic = Network(sample_initial_weights(self.rng, critic_hyper), critic_hyper)
        self.policy = Network(weights, hyper)

        variables = self.policy.variables + self.critic.variables
        signature = [
            tf.TensorSpec((None, len(hyper.input_scale))),  # observations
            tf.TensorSpec((None,), tf.int64),  # actions
            tf.TensorSpec((None, len(hyper.head_start))),  # old_logits
            tf.TensorSpec((None,)),  # advantages
            tf.TensorSpec((None,)),  # value_targets
        ]
        self.train_step = build_train_step(self.compute_loss, signature, variables, hyper)

    def compute_loss(
        self,
        observations: Tensor,
        actions: Tensor,
        old_logits: Tensor,
        advantages: Tensor,
        value_targets: Tensor,
    ) -> Metrics:
        """The joint loss of the policy and the critic, on one minibatch."""
        import tensorflow as tf

        hyper = self.hyper
        logits = self.policy(observations)
        log_ratio = compute_log_probs(logits, actions) - compute_log_probs(old_logits, actions)
        ratio = tf.exp(log_ratio)
        is_clipped = tf.abs(ratio - 1) > hyper.ppo_clip

        policy_loss = -tf.reduce_mean(compute_clipped_objective(ratio, advantages, hyper.ppo_clip))
        value_loss = tf.reduce_mean(tf.square(self.critic(observations)[:, 0] - value_targets))
        entropy = tf.reduce_mean(compute_entropy(logits))

        return {
            "loss": policy_loss + value_loss - hyper.ppo_entropy * entropy,
            "entropy": entropy,
            "approx_kl": tf.reduce_mean(ratio - 1 - log_ratio),
            "clip_fraction": tf.reduce_mean(tf.cast(is_clipped, tf.float32)),
        }

    def compute_critic_targets(self, batch: list[Episode]) -> tuple[Array, Array]:
        """The critic's value of each step, and the lambda-return that it should have predicted."""
        hyper = self.hyper
        critic_weights = self.critic.get_weights()
        predictions = []
        targets = []

        for episode in batch:
            outputs = compute_logits(critic_weights, episode.observations)[:, 0]
            values = self.return_scale * outputs.astype(float)
            advantages = compute_gae(episode, values, hyper.gamma, hyper.ppo_lambda)

            predictions.append(values[:-1])
            targets.append(values[:-1] + advantages)

        return np.concatenate(predictions), np.concatenate(targets)

    def update(self, batch: list[Episode]) -> Metrics:
        """Learn from one batch. The metrics are means over its minibatches."""
        returns = [compute_discounted_returns(each.rewards, self.hyper.gamma) for each in batch]
        mean_square = np.mean(np.concatenate(returns) ** 2)
        self.return_scale = max(self.return_scale, math.sqrt(mean_square))

        observations, actions = concatenate_steps(batch)
        old_logits = compute_logits(self.policy.get_weights(), observations)
        values, targets = self.compute_critic_targets(batch)
        advantages = targets - values
        advantages = normalize_values(advantages).astype(np.float32)
        value_targets = (targets / (self.return_scale or 1)).astype(np.float32)

        columns = [observations, actions, old_logits, advantages, value_targets]
        history = [
            self.train_step(*(column[indices] for column in columns))
            for indices in self.sample_minibatches(len(actions))
        ]

        metrics = {name: fmean(np.mean(step[name]) for step in history) for name in history[0]}
        return metrics | {"explained_variance": compute_explained_variance([values], [targets])}

    def sample_minibatches(self, step_count: int) -> Iterator[Array]:
        """The indices of a batch's steps, sampled and split again for each epoch."""
        sample_size = min(step_count, EPOCH_STEPS_PER_EPISODE * self.hyper.batch_size)
        for _ in range(self.hyper.ppo_passes):
            indices = self.rng.permutation(step_count)[:sample_size]
            yield from np.array_split(indices, min(self.hyper.ppo_minibatches, sample_size))


# ── Errors ────────────────────────────────────────────────────────────────────────────────────────


class Failure(Exception):
    """An error that the user can correct. The command line prints it without a traceback."""


@contextmanager
def wrap_errors(action: str, error_types: Any = OSError, failure: Any = Failure) -> Iterator[None]:
    """Turn an error into a one-line Failure that names the action and the cause."""
    try:
        yield
    except error_types as error:
        cause = getattr(error, "strerror", None) or str(error) or repr(error)
        raise failure(f"cannot {action}: {' '.join(cause.split())}") from error


@contextmanager
def guard_user_code(action: str, working_directory: Path) -> Iterator[None]:
    """Run an environment's code: undo any change of directory, and locate any exception."""
    with wrap_errors(action, Failure), chdir(working_directory):
        try:
            yield
        except Failure:
            raise
        except (Exception, SystemExit) as error:
            raise Failure(f"{type(error).__name__}: {error}{locate_exception(error)}") from error


def locate_exception(error: BaseException) -> str:
    """The innermost file and line of the user's code in a traceback, if it has any."""
    libraries = {"gymnasium", "numpy", *sys.stdlib_module_names}
    frames = list(traceback.walk_tb(error.__traceback__))
    if error.__cause__:  # Gymnasium raises some errors again, with a longer message
        frames += traceback.walk_tb(error.__cause__.__traceback__)

    locations = []
    for frame, line_number in frames:
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package not in libraries and frame.f_code.co_filename != __file__:
            locations.append(f" ({frame.f_code.co_filename}, line {line_number})")

    not_installed = [location for location in locations if "site-packages" not in location]
    return (not_installed or locations or [""])[-1]


def escape_control_characters(text: object) -> str:
    """A user's text, with escapes for whatever a terminal or a font cannot show."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in str(text))


# ── Settings: what the user asked for ─────────────────────────────────────────────────────────────

MAX_WORKERS = 61 if sys.platform == "win32" else 64  # Windows can wait on no more
MAX_TIME_LIMIT = 100_000  # steps in one episode

EVALUATION_SETTINGS = {"greedy", "render", "gif", "csv"}
TRAINING_SETTINGS = {"algorithm", "resume", *ProgramHyperparameters.model_fields} - {"episodes"}


class Settings(ProgramHyperparameters):
    """One field for each flag. A hyperparameter that is None takes the algorithm's value."""

    env: str = LANDER
    """A Gym environment with discrete actions; your own is module:Id."""
    env_kwargs: dict[str, pydantic.JsonValue] | None = None
    """Keyword arguments for the environment, as a JSON object."""
    max_steps: Annotated[int, Field(ge=1, le=MAX_TIME_LIMIT)] | None = None
    """An episode's time limit, in place of the registered one."""
    weights: Annotated[tuple[str, ...], Field(min_length=1)] | None = None
    """The file to write, or the files and directories to evaluate, in place of ws.p."""
    episodes: PositiveCount | None = None  # type: ignore[assignment]
    """Train for exactly this many episodes, or evaluate on this many in place of 100."""
    seed: Annotated[int, Field(ge=0, lt=2**64)] = 0
    """One seed gives one result."""
    workers: Annotated[int, Field(ge=1, le=MAX_WORKERS)] | None = None
    """Rollout processes, in place of one for each core; 1 means this process."""

    algorithm: Literal["reinforce", "plain", "actor-critic"] = "reinforce"
    """reinforce; plain, which adds nothing to the handout; or actor-critic, which is PPO."""
    resume: Path | None = None
    """Start from the weights in this file."""

    greedy: bool = False
    """Take the likeliest action, not a sample."""
    render: bool = False
    """Show the episodes in a window."""
    gif: Path | None = None
    """Record the first episodes in this file."""
    csv: Path | None = None
    """Write the results to this file, for a spreadsheet."""

    def __init__(self, **values: Any) -> None:
        """Validate the settings, which may be Python values or the command line's text."""
        omitted = [name for name in ProgramHyperparameters.model_fields if values.get(name) is None]
        values = {name: value for name, value in values.items() if name not in omitted}

        try:
            super().__init__(**values)
        except pydantic.ValidationError as error:
            problem = error.errors()[0]
            name = str(problem["loc"][0])
            cause = problem["msg"].removeprefix("Value error, ").replace("Input should", "should")
            actual = f"{name}={values[name]!r:.80}"
            raise Failure(f"{format_flag(name)}: {cause} (got {actual})") from None

        self.__dict__.update(dict.fromkeys(omitted))

    @pydantic.field_validator("*", mode="before")
    @classmethod
    def _reject_mixed_booleans(cls, value: Any, info: pydantic.ValidationInfo) -> Any:
        is_switch = cls.model_fields[str(info.field_name)].annotation is bool
        if is_switch != isinstance(value, bool | np.bool_):
            raise ValueError(f"should {'be' if is_switch else 'not be'} True or False")
        return value

    @pydantic.field_validator("env_kwargs", mode="before")
    @classmethod
    def _merge_json_objects(cls, objects: Any) -> Any:
        merged: dict[str, Any] = {}
        try:
            for each in ensure_list(objects):
                parsed = json.loads(each if isinstance(each, str) else json.dumps(each))
                merged.update(**({} if parsed is None else parsed))
        except TypeError, ValueError:
            raise ValueError("""should be a JSON object, such as '{"gravity": -5}'""") from None
        return merged or None

    @pydantic.field_validator("weights", mode="before")
    @classmethod
    def _convert_paths_to_text(cls, paths: Any) -> Any:
        if paths is None:
            return None

        # Path would drop the final slash that marks a directory.
        return [os.fspath(p) if isinstance(p, os.PathLike) else p for p in ensure_list(paths)]

    @pydantic.field_validator("hidden")
    @classmethod
    def _validate_layer_count(cls, hidden: tuple[int, ...]) -> tuple[int, ...]:
        if len(hidden) != HIDDEN_LAYER_COUNT:
            raise ValueError(f"should be {HIDDEN_LAYER_COUNT} numbers, one for each layer")
        return hidden

    def given(self) -> dict[str, Any]:
        """The settings that the user gave, except None and evaluation switches that are off."""
        given = {name: value for name, value in self if name in self.model_fields_set}
        switched_off = {name for name in EVALUATION_SETTINGS if not given.get(name)}
        return {
            name: value
            for name, value in given.items()
            if value is not None and name not in switched_off
        }


def ensure_list(value: Any) -> list[Any]:
    """The items of a collection, or else a list of just this value."""
    is_collection = isinstance(value, Iterable) and not isinstance(value, str | dict)
    return list(value) if is_collection else [value]


def reject_flags(given: dict[str, Any], names: Iterable[str], reason: str) -> None:
    """Fail if any of these settings was given, since it would be ignored."""
    for name in given:
        if name in names:
            raise Failure(f"{format_flag(name)} {reason}")


# ── Settings as a command line ────────────────────────────────────────────────────────────────────


def format_flag(name: str) -> str:
    """The flag for a setting."""
    return "--" + name.replace("_", "-")


def format_value(value: Any) -> str:
    """One value, as a user would type it."""
    if isinstance(value, dict):
        return json.dumps(value)
    if isinstance(value, float):
        return str(value).removesuffix(".0")
    return str(value)


def format_arguments(values: dict[str, Any]) -> list[str]:
    """The command-line arguments that give these settings."""
    arguments = []
    for name, value in values.items():
        texts = [format_value(item) for item in ensure_list(value)]

        if isinstance(value, bool):
            arguments += [format_flag(name if value else f"no_{name}")]
        elif len(texts) == 1 and texts[0].startswith("-"):  # which would be parsed as a flag
            arguments += [f"{format_flag(name)}={texts[0]}"]
        else:
            arguments += [format_flag(name), *texts]

    return arguments


def format_command(*arguments: str) -> str:
    """A command that runs this script, quoted for the user's shell."""
    is_on_path = Path(shutil.which("python") or "") == Path(sys.executable)
    words = ["python" if is_on_path else sys.executable, __file__, *arguments]

    if sys.platform == "win32":
        return " ".join(map(quote_for_windows, words))
    return shlex.join(words)


def quote_for_windows(argument: str) -> str:
    """An argument as cmd and PowerShell accept it."""
    if re.fullmatch(r"[\w\\:.-]+", argument):
        return argument
    return '"' + argument.replace('"', '""') + '"'


# ── Environments: the lander, or anyone's own ─────────────────────────────────────────────────────

PASS_THRESHOLD = 180.0  # the assignment's
MAX_FILE_NAME_BYTES = 255
LANDER_MODULE = "gymnasium.envs.box2d.lunar_lander"


@dataclass(frozen=True)
class Environment:
    """A Gym environment that the policy can act in, and the thresholds that judge its returns."""

    id: str
    name: str  # its id and its keyword arguments
    open: Callable[..., Any]  # `open_env`, given all but the seed and the options
    time_limit: int
    registered_time_limit: int | None
    observation_space: gym.Space[Any]
    input_count: int
    action_count: int
    render_modes: Sequence[str]
    is_lander: bool
    thresholds: dict[str, float]  # "pass" and "solved", if any; the first decides the verdict

    @property
    def verdict_time_limit(self) -> int:
        """The registered time limit. An environment that has none keeps the user's."""
        return self.registered_time_limit or self.time_limit

    @property
    def solved_threshold(self) -> float:
        """Gym's threshold, or infinity if there is none or the time limit is too short for it."""
        is_shortened = self.time_limit < (self.registered_time_limit or MAX_TIME_LIMIT)
        return math.inf if is_shortened else self.thresholds.get("solved", math.inf)

    @property
    def default_weights_path(self) -> Path:
        """ws.p is for the lander with no keyword arguments. Any other has a file of its own."""
        if self.name == LANDER:
            return Path("ws.p")

        name = re.sub(r"[^\w.-]+", "-", f"ws {self.name}").rstrip("-") + ".p"
        if len(name.encode()) > MAX_FILE_NAME_BYTES:
            name = f"{name[:50]}-{compute_checksum(self.name)}.p"
        return Path(name)

    def is_standard_time_limit(self, time_limit: int) -> bool:
        """Whether the thresholds were meant for episodes of this length."""
        return time_limit == (self.registered_time_limit or MAX_TIME_LIMIT)

    def format_label(self, time_limit: int) -> str:
        """The label for returns that were measured under this time limit."""
        if self.is_standard_time_limit(time_limit):
            return self.name
        return f"{self.name} (time limit changed to {time_limit:,} steps)"


def inspect_environment(
    env_id: str, env_kwargs: dict[str, Any] | None = None, max_steps: int | None = None
) -> Environment:
    """Make the environment once, to describe it and to check that its spaces are supported."""
    options = dict(env_kwargs or {})
    time_limit = resolve_time_limit(max_steps, options.pop("max_episode_steps", None))

    with guard_user_code(f"make {env_id}", Path.cwd()), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # SWIG's and pygame's deprecation notices
        if ":" in env_id:
            importlib.import_module(env_id.partition(":")[0])
        working_directory = Path.cwd()  # the import may have changed it

        env: Any = gym.make(env_id, disable_env_checker=True, **options)
        validate_spaces(env)
        env.reset(seed=0)  # `close` may depend on it
        env.close()

        registered = gym.spec(env.unwrapped.spec.id)
        spec = build_worker_spec(registered, options)

    return Environment(
        id=spec.id,
        name=format_env_name(spec.id, env_kwargs),
        open=functools.partial(open_env, spec, working_directory),
        time_limit=time_limit or registered.max_episode_steps or MAX_TIME_LIMIT,
        registered_time_limit=registered.max_episode_steps,
        observation_space=env.observation_space,
        input_count=gym.spaces.flatdim(env.observation_space),
        action_count=int(env.action_space.n),
        render_modes=env.metadata.get("render_modes") or [],
        is_lander=is_lander(env),
        thresholds=get_thresholds(env, registered),
    )


def resolve_time_limit(max_steps: int | None, max_episode_steps: Any) -> int | None:
    """The user's time limit, from --max-steps or from Gym's own keyword, in which -1 means none."""
    if max_episode_steps is None:
        return max_steps
    if max_steps:
        raise Failure("--max-steps conflicts with max_episode_steps in --env-kwargs")
    if max_episode_steps not in (-1, *range(1, MAX_TIME_LIMIT + 1)):
        raise Failure(f"max_episode_steps should be a whole number from 1 to {MAX_TIME_LIMIT:,}")

    return MAX_TIME_LIMIT if max_episode_steps == -1 else int(max_episode_steps)


def validate_spaces(env: Env) -> None:
    """Fail unless the actions are discrete, and the observations flatten to a fixed size."""
    if not isinstance(env.action_space, gym.spaces.Discrete):
        raise Failure(f"it needs Discrete actions, not {type(env.action_space).__name__}")

    space = env.observation_space
    try:
        gym.spaces.flatdim(space)
    except NotImplementedError, ValueError:
        raise Failure(f"it needs flattenable observations of a fixed size, not {space}") from None


def is_lander(env: Any) -> bool:
    """Whether this is Gym's lander or a subclass, with its own observations and actions."""
    modules = [ancestor.__module__ for ancestor in type(env.unwrapped).__mro__]
    return (
        LANDER_MODULE in modules
        and env.observation_space == env.unwrapped.observation_space
        and (env.observation_space.shape, env.action_space.n) == ((8,), 4)
    )


def get_thresholds(env: Any, registered: EnvSpec) -> dict[str, float]:
    """The assignment's threshold if it applies, and the registered one if there is one."""
    solved = registered.reward_threshold
    thresholds = {} if solved is None else {"solved": float(solved)}

    # A wrapper that `gym.make` did not add, or another threshold, suggests rescaled rewards.
    while isinstance(env, gym.wrappers.TimeLimit | gym.wrappers.OrderEnforcing):
        env = env.env
    is_unwrapped = env is env.unwrapped
    has_standard_threshold = solved in (None, gym.spec(LANDER).reward_threshold)

    if is_lander(env) and is_unwrapped and has_standard_threshold:
        return {"pass": PASS_THRESHOLD} | thresholds
    return thresholds


def format_env_name(env_id: str, env_kwargs: dict[str, Any] | None) -> str:
    """An environment's id, and its keyword arguments if it has any."""
    return f"{env_id} {json.dumps(env_kwargs, sort_keys=True)}" if env_kwargs else env_id


def build_worker_spec(registered: EnvSpec, options: dict[str, Any]) -> EnvSpec:
    """All that a worker needs to make the environment."""
    # A worker cannot import an entry point that names the caller's own script.
    creator: Any = registered.entry_point
    if isinstance(creator, str):
        creator = load_env_creator(creator)

    return dataclasses.replace(
        registered,
        entry_point=creator,
        kwargs=registered.kwargs | options,
        order_enforce=False,  # `collect_episode` always resets first
    )


# ── Running an environment ────────────────────────────────────────────────────────────────────────


@contextmanager
def open_env(spec: EnvSpec, working_directory: Path, seed: int, **options: Any) -> Iterator[Env]:
    """A new environment for a `with` block, in which nothing but the seed decides what happens."""
    with guard_user_code(f"run {spec.id}", working_directory):
        seed_global_generators(seed)
        env = gym.make(spec, disable_env_checker=True, **options)
        env.unwrapped.np_random = np.random.default_rng(seed)
        env.unwrapped.action_space.seed(seed)
        env.unwrapped.observation_space.seed(seed)

        try:
            yield env
        except BaseException:
            with suppress(Exception):  # which must not hide the first error
                env.close()
            raise
        env.close()


def seed_global_generators(seed: int) -> None:
    """Seed the generators that some environments use in place of their own."""
    random.seed(seed)
    np.random.seed(seed)


def is_vector_space(space: gym.Space[Any]) -> bool:
    """Whether a space's values are already the vectors that the policy takes."""
    return isinstance(space, gym.spaces.Box) and len(space.shape) == 1


def adapt_spaces(env: Any) -> Any:
    """The same environment, with each observation as a vector, and with actions from 0."""
    if not is_vector_space(env.observation_space):
        env = gym.wrappers.FlattenObservation(env)

    if start := int(env.action_space.start):
        space: Any = gym.spaces.Discrete(env.action_space.n)
        env = gym.wrappers.TransformAction(env, lambda action: start + action, space)
    return env


def collect_episode_in_new_env(
    open_env: Callable[..., Any], seed: int, weights: Weights, time_limit: int, greedy: bool = False
) -> tuple[Any, ...]:
    """One Episode, as a plain tuple that any process can unpickle."""
    with open_env(seed, max_episode_steps=time_limit) as env:
        episode = collect_episode(adapt_spaces(env), weights, seed, greedy)
        if not is_finite([episode.observations, episode.rewards]):
            raise Failure("it returned a reward or observation of NaN or inf")

    return tuple(episode)


def is_finite(arrays: Iterable[Array]) -> bool:
    """Whether no array holds a NaN or an infinity."""
    return all(np.isfinite(array).all() for array in arrays)


def validate_reset_and_step(open_env: Callable[..., Any], seed: int) -> None:
    """Fail unless `reset` and `step` return what Gymnasium documents."""
    with open_env(seed, max_episode_steps=-1) as env:  # TimeLimit would unpack the result first
        space = env.observation_space
        validate_result("reset", env.reset(seed=seed), ["observation", "info"], space)

        names = ["observation", "reward", "terminated", "truncated", "info"]
        validate_result("step", env.step(int(env.action_space.start)), names, space)


def validate_result(method: str, result: Any, names: list[str], space: gym.Space[Any]) -> None:
    """Fail, naming the value at fault, unless `result` holds a usable value for each name."""
    if not isinstance(result, tuple | list) or len(result) != len(names):
        raise Failure(f"{method} returned {result!r:.200}; expected ({', '.join(names)})")

    expectations: dict[str, tuple[str, Callable[[Any], Any]]] = {
        "observation": (f"a finite value in {space}", lambda value: fits_space(value, space)),
        "reward": ("a finite number", lambda value: math.isfinite(value)),
        "terminated": ("True or False", lambda value: value in (True, False)),
        "truncated": ("True or False", lambda value: value in (True, False)),
    }
    for name, value in zip(names[:-1], result[:-1], strict=True):
        expected, is_valid = expectations[name]
        with suppress(Exception):
            if is_valid(value):
                continue

        shape = f" of shape {value.shape}" if isinstance(value, np.ndarray) else ""
        raise Failure(f"{method} returned the {name} {value!r:.200}{shape}; expected {expected}")


def fits_space(observation: Any, space: gym.Space[Any]) -> bool:
    """Whether the policy can take this observation. A Box's bounds and dtype do not matter."""
    if isinstance(space, gym.spaces.Discrete) and not space.contains(int(observation)):
        return False

    flat = observation if is_vector_space(space) else gym.spaces.flatten(space, observation)
    vector = np.asarray(flat, np.float32)
    return vector.shape == (gym.spaces.flatdim(space),) and is_finite([vector])


# ── The caller's process: leave it as it was ──────────────────────────────────────────────────────


@contextmanager
def override_environment_variables(**variables: str) -> Iterator[None]:
    """Set environment variables in a `with` block. Any other change to them is undone too."""
    original = dict(os.environ)
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in os.environ.keys() - original.keys():
            del os.environ[name]
        os.environ.update(original)


@contextmanager
def preserve_process_state(env_id: str = "") -> Iterator[None]:
    """Restore the process's global state, and raise Failure for what the machine lacks."""
    with ExitStack() as stack:
        stack.enter_context(override_environment_variables())
        stack.enter_context(warnings.catch_warnings())
        stack.enter_context(threadpool_limits(1))  # as in a worker; more would round differently
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())

        try:
            if ":" in env_id:  # module:Id, whose module may be in the working directory
                sys.path.insert(0, os.getcwd())
                stack.callback(sys.path.remove, os.getcwd())
            yield
        except BrokenPipeError:
            raise
        except (OSError, ImportError) as error:
            raise Failure(str(error)) from error


def call_uninterrupted[Result](function: Callable[[], Result]) -> Result:
    """Call a function in another thread, where no signal handler can raise an exception.

    Ctrl-C takes effect when it returns. Processes that it starts leave Ctrl-C and SIGHUP to us.
    """

    def block_signals() -> None:
        if sys.platform != "win32":
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT, signal.SIGHUP])

    with ThreadPoolExecutor(1) as thread:
        thread.submit(block_signals).result()
        return thread.submit(function).result()


def import_tensorflow() -> None:
    """Import TensorFlow and Keras quietly, whatever the user has configured them to do."""
    import_matplotlib()  # Keras imports it

    with override_environment_variables(**TENSORFLOW_VARIABLES):
        tf = call_uninterrupted(lambda: importlib.import_module("tensorflow"))  # it can drop Ctrl-C
        keras = importlib.import_module("keras")

    if keras.config.backend() != "tensorflow":
        raise Failure(f"Keras is already imported with the {keras.config.backend()} backend")

    # One thread gives a fixed order of addition. It is too late if the caller has used TensorFlow.
    with suppress(RuntimeError):
        tf.config.threading.set_intra_op_parallelism_threads(1)
        tf.config.threading.set_inter_op_parallelism_threads(1)


def import_matplotlib() -> None:
    """Import Matplotlib, even if MPLBACKEND names a notebook's backend that is not installed."""
    if "matplotlib" in sys.modules:
        return

    with override_environment_variables(MPLBACKEND=""):
        import matplotlib

    with suppress(KeyError, ValueError):  # what the import would have done, for the caller's plots
        matplotlib.rcParams["backend"] = os.environ["MPLBACKEND"]


# ── Workers: they change the speed, and never a result ────────────────────────────────────────────

WORKER_VARIABLES = {"OPENBLAS_NUM_THREADS": "1", "PYTHONBREAKPOINT": "0"}  # one core, no stdin
IDLE_TIMEOUT = 5  # seconds; so that no worker outlives a killed parent for long
MAX_PENDING_EPISODES = 200  # keeps memory flat
TASKS_PER_WORKER = 8  # in one call: enough to even out the episodes' lengths
PICKLING_LOCK = threading.Lock()  # cloudpickle has one registry for all threads


class WorkerFailure(Failure):
    """A fault of the workers, and not of the weights that they were given."""


def pickle_by_value(function: Callable[..., Any]) -> Callable[..., Any]:
    """A function with all its code, pickled once, for workers that may not find this file.

    Its annotations go with it, and an alias that a `type` statement defines cannot be sent.
    """
    with PICKLING_LOCK, ExitStack() as stack:
        if __name__ in sys.modules:
            cloudpickle.register_pickle_by_value(sys.modules[__name__])
            stack.callback(cloudpickle.unregister_pickle_by_value, sys.modules[__name__])
        code = cloudpickle.dumps(function)

    def call_in_worker(*arguments: Any) -> Any:
        # Unpickling takes a tenth as long as an episode, so each worker does it only once.
        worker_globals = vars(sys.modules["__main__"])
        load_function = worker_globals.setdefault("load_function", functools.cache(pickle.loads))
        return load_function(code)(*arguments)

    return call_in_worker


def run_task(
    function: Callable[..., Any], seeds: Sequence[int], options: dict[str, Any], directory: Path
) -> Path:
    """In a worker: call `function` on each seed, and return the file that holds the results.

    A pipe would block this process forever if a worker were killed halfway through a large result.
    """
    results = [function(seed, **options) for seed in seeds]

    path = directory / uuid.uuid4().hex
    action = f"write to the temporary directory {directory.parent}"
    with wrap_errors(action, OSError, WorkerFailure):
        path.write_bytes(pickle.dumps(results))
    return path


class WorkerPool(RolloutCollector):
    """Collects episodes on a pool of processes, or in this one if there is only one worker."""

    def __init__(self, environment: Environment, workers: int | None, episode_count: int) -> None:
        """Use no more `workers`, by default one for each core, than `episode_count` can occupy."""
        self.worker_count = min(workers or loky.cpu_count(), episode_count, MAX_WORKERS)
        if multiprocessing.current_process().daemon:  # as in a Pool, where it may have no children
            self.worker_count = 1

        self.environment = environment
        self.step_count = 0
        self.time_limit = environment.time_limit

        self.tasks: dict[Callable[..., Any], Callable[..., Path]] = {}
        self.executor: Any = None
        self.resources = ExitStack()

    def collect_rollouts(self, weights: Weights, seeds: Sequence[int]) -> list[Episode]:
        """One episode for each seed."""
        episodes = list(self.iterate_rollouts(weights, seeds))
        self.step_count += sum(len(episode.actions) for episode in episodes)
        return episodes

    def iterate_rollouts(
        self, weights: Weights, seeds: Sequence[int], greedy: bool = False
    ) -> Iterator[Episode]:
        """One episode for each seed, in order, with only a few in memory at a time."""
        options = {"weights": weights, "time_limit": self.time_limit, "greedy": greedy}
        for chunk in itertools.batched(seeds, MAX_PENDING_EPISODES, strict=False):
            yield from map(Episode._make, self.map(collect_episode_in_new_env, chunk, **options))

    def map(self, function: Callable[..., Any], seeds: Sequence[int], **options: Any) -> Any:
        """Start function(environment.open, seed, **options) for each seed; iterate for results."""
        if self.worker_count == 1:
            return (function(self.environment.open, seed, **options) for seed in seeds)

        if function not in self.tasks:
            bound_function = functools.partial(function, self.environment.open)
            with wrap_errors("send the environment to workers (try --workers 1)", Exception):
                self.tasks[function] = pickle_by_value(functools.partial(run_task, bound_function))

        with wrap_errors("use the workers", (OSError, loky.BrokenProcessPool), WorkerFailure):
            futures = call_uninterrupted(lambda: self.submit(self.tasks[function], seeds, options))
        return self.read_results(futures)

    def submit(self, task: Callable[..., Path], seeds: Sequence[int], options: Any) -> list[Any]:
        """Queue the seeds in chunks, and start any workers that are not running."""
        if not self.executor:
            self.directory = Path(self.resources.enter_context(tempfile.TemporaryDirectory()))
            self.executor = loky.ProcessPoolExecutor(
                self.worker_count, timeout=IDLE_TIMEOUT, env=WORKER_VARIABLES
            )
            self.resources.callback(self.executor.shutdown, kill_workers=True)

        # loky's own `map` cancels futures when it is interrupted, which crashes `shutdown`.
        chunk_size = math.ceil(len(seeds) / (TASKS_PER_WORKER * self.worker_count))
        chunks = itertools.batched(seeds, chunk_size, strict=False)
        return [self.executor.submit(task, chunk, options, self.directory) for chunk in chunks]

    def read_results(self, futures: list[Any]) -> Iterator[Any]:
        """Each seed's result, in order."""
        for future in futures:
            with wrap_errors("use the workers", loky.BrokenProcessPool, WorkerFailure):
                path = future.result()

            results = pickle.loads(path.read_bytes())
            path.unlink()
            yield from results

    def close(self) -> None:
        """Kill the workers and delete their files. A later call starts new ones."""
        self.executor = None
        self.resources.close()


# ── Progress ──────────────────────────────────────────────────────────────────────────────────────

PROGRESS_DELAY = 1  # seconds before a bar appears
PROGRESS_LINE_INTERVAL = 5  # seconds


class ProgressBar(tqdm):  # type: ignore[type-arg]
    """tqdm's bar, without the thread and the process lock that it would leave behind."""

    monitor_interval = 0


ProgressBar.set_lock(threading.RLock())


@contextmanager
def open_progress() -> Iterator[Callable[[float, str], None]]:
    """Yields show_progress(fraction, text): a bar on a terminal, or else an occasional line."""
    last_line_time = time.monotonic()

    def show_progress(fraction: float, text: str) -> None:
        nonlocal last_line_time
        if not bar.disable:
            bar.set_description_str(text, refresh=False)
            bar.update(fraction - bar.n)
        elif time.monotonic() - last_line_time >= PROGRESS_LINE_INTERVAL:
            print_message(f"{fraction:4.0%} {text}")
            last_line_time = time.monotonic()

    bar = ProgressBar(
        total=1,
        bar_format="{percentage:3.0f}%|{bar}| {elapsed} {desc}",
        disable=None,  # unless stderr is a terminal
        delay=PROGRESS_DELAY,
        miniters=0,
        leave=False,
    )
    with bar:
        yield show_progress


def print_message(text: str) -> None:
    """Print to stderr, above any progress bar. A closed terminal is no reason to fail."""
    with suppress(OSError):
        ProgressBar.write(text, file=sys.stderr)


# ── Writing files ─────────────────────────────────────────────────────────────────────────────────

MAX_FILE_MB = 64


def validate_writable(path: str | Path) -> None:
    """Fail now, and not after the work is done."""
    with wrap_errors(f"write {path}", Exception):
        if os.path.basename(path) in ("", ".") or Path(path).resolve() == RUNS_DIRECTORY.resolve():
            raise OSError("it names a directory; give a file name")

        with suppress(FileNotFoundError):
            os.stat(path)  # raises for a name that the file system cannot hold
            if not (os.path.isfile(path) and os.access(path, os.R_OK | os.W_OK)):
                raise OSError("it is a directory, a device or read-only")

        tempfile.TemporaryFile(dir=Path(path).resolve().parent).close()


def write_atomically(path: Path, content: bytes) -> None:
    """Whatever happens, `path` holds all of its old content or all of the new."""
    target = path.resolve()
    temporary_path = target.with_name(f".{uuid.uuid4().hex}")

    with wrap_errors(f"write {path}"), ExitStack() as stack:
        stack.callback(temporary_path.unlink, missing_ok=True)
        with open(temporary_path, "xb") as file:
            if target.exists():
                shutil.copymode(target, temporary_path)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())

        temporary_path.replace(target)


def write_json(path: Path, record: object) -> None:
    """Write strict JSON, in which infinity is text."""
    strict = json.loads(json.dumps(record, default=str), parse_constant=str)
    write_atomically(path, json.dumps(strict, indent=2).encode())


def save_weights(path: str | Path, weights: Weights) -> None:
    """Write a weights file."""
    write_atomically(Path(path), pickle_weights(weights))


def compute_checksum(text: str) -> str:
    """Eight hexadecimal digits that tell one text from another."""
    return f"{zlib.crc32(ascii(text).encode()):08x}"


def estimate_file_size(layer_sizes: Sequence[int]) -> int:
    """An upper bound on the bytes that `save_weights` writes: 9 a number, and 10 a row."""
    shapes = get_expected_shapes(layer_sizes)
    return sum(9 * math.prod(shape) + 10 * shape[0] + 100 for shape in shapes)


# ── Unpickling anyone's arrays, and running nothing that is in the file ───────────────────────────

COST_PER_NUMBER = 2.1  # the most opcodes that a pickle spends on one
COST_PER_ARRAY = 10
UNSUPPORTED_OPCODES = b"d}su\x8f\x91io\x81\x92"  # those that build dicts, sets and objects


class PickledPart:
    """The pickled state of an array or a dtype. NumPy's own loaders crash on damaged ones."""

    def __init__(self, kind: Any = None, state: Any = None) -> None:
        self.kind = kind  # a dtype's, such as "f4"
        self.state = state

    def __setstate__(self, state: Any) -> None:
        """Keep what the pickle would have built the part from."""
        self.state = state

    @classmethod
    def from_kind(cls, kind: Any, _shape_or_align: Any, _type_or_copy: Any) -> Self:
        """An array or a dtype, whose state comes later."""
        return cls(kind)

    @classmethod
    def from_buffer(cls, data: Any, dtype: Any, shape: Any, order: Any) -> Self:
        """An array, as protocol 5 stores it."""
        return cls(state=(1, shape, dtype, order == "F", data))

    @classmethod
    def from_scalar(cls, dtype: Any, data: Any) -> Self:
        """One NumPy number."""
        return cls(state=(1, (), dtype, False, data))


class ArrayUnpickler(pickle._Unpickler):  # noqa: SLF001 (the public one cannot be given a limit)
    """Reads lists, numbers and arrays, within a budget of opcodes and elements."""

    def __init__(self, content: bytes, budget: float) -> None:
        super().__init__(io.BytesIO(content), encoding="latin1")
        self.budget = budget

        # Two opcodes trust the file: one allocates before it reads, one takes keys that collide.
        loaders: dict[int, Any] = dict(self.dispatch)
        loaders[ord(pickle.BYTEARRAY8)] = loaders[ord(pickle.BINBYTES8)]
        loaders[ord(pickle.PUT)] = ArrayUnpickler.load_memo_key
        loaders |= dict.fromkeys(UNSUPPORTED_OPCODES, ArrayUnpickler.reject_opcode)

        self.dispatch = {  # type: ignore[misc]
            opcode: functools.partial(self.run_opcode, loader) for opcode, loader in loaders.items()
        }

    def run_opcode(self, loader: Callable[[Any], None], unpickler: Any) -> None:
        """Execute one opcode, and count it."""
        self.spend_budget(1)
        loader(unpickler)

    def spend_budget(self, cost: int) -> None:
        """Fail once the file has cost more than the largest network would."""
        self.budget -= cost
        if self.budget < 0:
            raise Failure(f"it holds more than a network at the limit of {MAX_UNITS:,} units")

    def load_memo_key(self: Any) -> None:
        """Memoize the latest object under a key, which must fit in 32 bits."""
        key = np.int32(self.readline())
        self.memo[key] = self.stack[-1]

    def reject_opcode(self) -> None:
        """Fail at an opcode that no list of arrays needs."""
        raise Failure("it holds a dict, set or object, and not a list of arrays")

    def find_class(self, module: str, name: str) -> Any:
        """Our substitute for a function that the pickle names."""
        match re.sub(r"^numpy\._?core\.\w+", "numpy", module), name:
            case "numpy", "ndarray" | "matrix" | "dtype" | "_reconstruct":
                return PickledPart.from_kind
            case "numpy", "_frombuffer":
                return PickledPart.from_buffer
            case "numpy", "scalar":
                return PickledPart.from_scalar
            case ("numpy", "array") | ("_codecs", "encode"):
                return lambda content, _: content  # the nested list or the text is usable as it is

        full_name = f"{module}.{name}"
        raise Failure(f"refused {full_name!r:.80}: not a NumPy array part")

    def unpack_part(self, part: Any) -> Any:
        """A part as nested lists of numbers and arrays. A shared part costs at each reference."""
        if isinstance(part, int | float):
            return part

        if isinstance(part, list | tuple):
            self.spend_budget(len(part) + COST_PER_ARRAY)
            return [self.unpack_part(item) for item in part]

        if isinstance(part, PickledPart):
            return self.unpack_array(*part.state)

        raise TypeError("neither a number, a list nor an array")

    def unpack_array(self, _version: Any, shape: Any, dtype: Any, fortran: Any, data: Any) -> Any:
        """The array that NumPy would have built from this state."""
        if isinstance(data, list):  # an array of arrays
            return self.unpack_part(data)

        if isinstance(data, str):  # Python 2 has no bytes
            data = data.encode("latin1")

        byte_order = dtype.state[1]
        array = np.frombuffer(data, f"{byte_order:.1}{dtype.kind:.3}")
        self.spend_budget(array.size + COST_PER_ARRAY)

        array = array.astype(np.float32, casting="same_kind")
        return array.reshape(shape, order="F" if fortran else "C")


def unpickle_arrays(content: bytes, budget: float) -> list[Array]:
    """The arrays in a pickle. Damaged bytes can raise nearly anything."""
    unpickler = ArrayUnpickler(content, budget)
    with replace_errors("it is truncated, damaged or not a pickle"):
        parts = unpickler.load()

    unpickler.budget = budget
    max_array_count = 4 * (HIDDEN_LAYER_COUNT + 1)  # enough to show what is wrong with the file
    with replace_errors("it is not a list of arrays of numbers"), np.errstate(all="ignore"):
        arrays = unpickler.unpack_part(parts)[:max_array_count]
        return [np.array(array, np.float32, order="C") for array in arrays]


@contextmanager
def replace_errors(cause: str) -> Iterator[None]:
    """Raise Failure(cause) in place of any error that is not a Failure already."""
    try:
        yield
    except Failure:
        raise
    except Exception as error:
        raise Failure(cause) from error


# ── Loading weights, and using them as a policy ───────────────────────────────────────────────────


def read_weights_file(path: Path) -> bytes:
    """A weights file's bytes."""
    size_limit = MAX_FILE_MB * 2**20
    with wrap_errors(f"read {path}", Exception):
        if path.is_dir():
            raise OSError("it is a directory, and no weights file (*.p, *.pkl) was found")
        if path.exists() and not path.is_file():
            raise OSError("it is a device")
        with open(path, "rb") as file:
            content = file.read(size_limit + 1)

    if not content:
        raise Failure(f"cannot use {path}: it is empty")
    if len(content) > size_limit:
        raise Failure(f"cannot use {path}: it is over the limit of {MAX_FILE_MB} MB")

    has_crlf = re.match(rb"[ -~]+\r\n", content)  # a text pickle that was written on Windows
    return content.replace(b"\r\n", b"\n") if has_crlf else content


def get_hidden_sizes(weights: Weights) -> tuple[int, ...]:
    """The units in each hidden layer."""
    return tuple(bias.size for bias in weights[1:-1:2])


def get_expected_shapes(layer_sizes: Sequence[Any]) -> list[tuple[Any, ...]]:
    """The shapes of the weights of a network whose layers have these sizes."""
    shapes: list[tuple[Any, ...]] = []
    for input_count, output_count in itertools.pairwise(layer_sizes):
        shapes += [(input_count, output_count), (output_count,)]
    return shapes


def convert_layout(arrays: list[Array]) -> Weights:
    """The course tester's layout, also from the handout's: W x + b, with W (outputs, inputs)."""
    weights = list(arrays)
    for index in range(1, len(weights), 2):
        if weights[index].ndim == 2 and 1 in weights[index].shape:  # a bias as a row or a column
            weights[index] = weights[index].ravel()

    layers = zip(weights[::2], weights[1::2], strict=False)
    if all(W.shape[1:] == b.shape for W, b in layers):
        return weights
    return [array.T.copy() for array in weights]


def validate_shapes(arrays: list[Array], weights: Weights, environment: Environment | None) -> None:
    """Fail unless `weights`, which were read as `arrays`, are a policy for the environment."""
    shapes = [array.shape for array in weights]
    hidden = get_hidden_sizes(weights)

    input_count: Any = "inputs"
    action_count: Any = "actions"
    if environment:
        input_count = environment.input_count
        action_count = environment.action_count
    elif shapes and all(shapes):
        input_count = shapes[0][0]
        action_count = shapes[-1][0]

    is_supported = len(hidden) == HIDDEN_LAYER_COUNT and max(hidden) <= MAX_UNITS
    if not is_supported or shapes != get_expected_shapes([input_count, *hidden, action_count]):
        names = [f"H{index + 1}" for index in range(HIDDEN_LAYER_COUNT)]
        expected = str(get_expected_shapes([input_count, *names, action_count])).replace("'", "")
        raise Failure(
            f"its shapes do not fit: found {[array.shape for array in arrays]};"
            f" expected {expected} or their transposes, with each H up to {MAX_UNITS:,}"
        )


def load_weights(path: str | Path, environment: Environment | None = None) -> Weights:
    """Read a weights file, and check that it is a policy for the environment, if one is given."""
    content = read_weights_file(Path(path))

    if environment:
        hidden = [MAX_UNITS] * HIDDEN_LAYER_COUNT
        shapes = get_expected_shapes([environment.input_count, *hidden, environment.action_count])
        max_number_count = sum(map(math.prod, shapes))
    else:
        max_number_count = max(len(content), MAX_UNITS**2)

    with wrap_errors(f"use {path}", Failure):
        arrays = unpickle_arrays(content, COST_PER_NUMBER * max_number_count)
        weights = convert_layout(arrays)
        validate_shapes(arrays, weights, environment)
        if not is_finite(weights):
            raise Failure("its weights are not finite")

    return weights


def load_policy(
    path: str | Path, greedy: bool = False, seed: int | None = None, env: Env | None = None
) -> Callable[[Any], int]:
    """A function from a raw observation to an action, which is sampled unless `greedy`.

    A file does not record the spaces. Give `env` if its observations are tuples or dicts, or if
    its actions or observations are Discrete and do not start at 0.
    """
    with wrap_errors(f"use {path!r} as a path", TypeError):
        weights = load_weights(path)
    with wrap_errors(f"use the seed {seed!r}", (TypeError, ValueError)):
        np.random.SeedSequence(seed)

    input_count = len(weights[0])
    noise = itertools.repeat(0) if greedy else generate_gumbel_noise(seed, len(weights[-1]))
    action_space: Any = env.action_space if env else gym.spaces.Discrete(len(weights[-1]))
    if getattr(action_space, "n", None) != len(weights[-1]):
        raise Failure(f"{path} has {len(weights[-1])} actions, and env has {action_space}")

    def select_action(observation: Any) -> int:
        try:
            x = flatten_observation(observation, input_count, env)
        except (TypeError, ValueError, LookupError) as error:
            problem = f"{path} takes {input_count} inputs, and got {observation!r:.200}"
            raise Failure(problem + suggest_observation_fix(observation, env)) from error

        logits = compute_logits(weights, x)
        return int(action_space.start + (logits + next(noise)).argmax())

    return select_action


def suggest_observation_fix(observation: Any, env: Env | None) -> str:
    """The likely reason that an observation could not be flattened, to end an error message."""
    match observation:
        case (_, dict()):
            return "; reset returns (observation, info), so pass only the observation"
        case tuple() | dict() if env is None:
            return "; for a Tuple or Dict space, give load_policy the env"
    return ""


def flatten_observation(observation: Any, input_count: int, env: Env | None) -> Array:
    """An observation as a vector. With no `env`, an integer is taken to be Discrete."""
    if env:
        observation = gym.spaces.flatten(env.observation_space, observation)
    elif isinstance(observation, int | np.integer) and input_count > 1:
        observation = gym.spaces.flatten(gym.spaces.Discrete(input_count), observation)

    return np.asarray_chkfinite(observation, np.float32).reshape(input_count)


# ── Evaluation: score saved weights ───────────────────────────────────────────────────────────────

EVALUATION_EPISODES = 100
OUTCOMES = ("at_rest_on_pad", "at_rest_off_pad", "crashed", "out_of_bounds", "timed_out")
PAD_HALF_WIDTH = 0.2
SCREEN_HALF_WIDTH = 1


@final
class Evaluation(TypedDict):
    """The statistics of one file's episode returns, as --json prints them."""

    weights: str
    env: str
    episodes: int
    mode: str
    mean: float
    std: float
    min: float
    max: float
    standard_error: float | None
    timed_out: int
    marks: dict[str, float]  # the reward thresholds
    passed: bool | None
    outcomes: NotRequired[dict[str, int]]  # for a lander
    no_verdict: NotRequired[str]  # why `passed` is None
    gif: NotRequired[str]


@final
class RejectedFile(TypedDict):
    """A file that could not be evaluated."""

    weights: str
    error: str
    passed: bool


def get_evaluation_seeds(seed: int, episode_count: int | None = None) -> range:
    """The episodes of --eval, and of a run's verdict."""
    return get_episode_seeds(seed, EVALUATION)[: episode_count or EVALUATION_EPISODES]


def classify_outcome(episode: Episode, environment: Environment) -> str:
    """How an episode ended. This reads no reward, since a wrapper may have changed those."""
    if not episode.terminated:
        return "timed_out"
    if not environment.is_lander:
        return "terminated"

    x, _, x_velocity, y_velocity, *_ = episode.observations[-1]
    if x_velocity == y_velocity == 0:  # exactly, since Box2D has put the body to sleep
        return "at_rest_on_pad" if abs(x) <= PAD_HALF_WIDTH else "at_rest_off_pad"
    return "out_of_bounds" if abs(x) >= SCREEN_HALF_WIDTH else "crashed"


def add_verdict(result: Evaluation, environment: Environment, time_limit: int) -> None:
    """Judge a mean return, or say why it can neither pass nor fail."""
    if not environment.thresholds:
        result["no_verdict"] = "the environment has no reward threshold"
    elif not environment.is_standard_time_limit(time_limit):
        result["no_verdict"] = "the reward threshold is for the environment's own time limit"
    else:
        result["passed"] = result["mean"] >= next(iter(environment.thresholds.values()))


def evaluate_file(path: Path, pool: WorkerPool, seeds: range, greedy: bool = False) -> Evaluation:
    """Roll out a file's policy on these seeds, and judge its mean return."""
    environment = pool.environment
    weights = load_weights(path, environment)

    returns = []
    outcome_counts: Counter[str] = Counter()
    with open_progress() as show_progress:
        for episode in pool.iterate_rollouts(weights, seeds, greedy):
            returns.append(episode.total_reward)
            outcome_counts[classify_outcome(episode, environment)] += 1

            text = f"{len(returns):,} of {len(seeds):,} episodes"
            show_progress(len(returns) / len(seeds), text)

    std = float(np.std(returns))
    result = Evaluation(
        weights=str(path),
        env=environment.format_label(pool.time_limit),
        episodes=len(returns),
        mode="greedy" if greedy else "sampled",
        mean=fmean(returns),
        std=std,
        min=min(returns),
        max=max(returns),
        standard_error=std / math.sqrt(len(returns) - 1) if len(returns) > 1 else None,
        timed_out=outcome_counts["timed_out"],
        marks=environment.thresholds,
        passed=None,
    )
    if environment.is_lander:
        result["outcomes"] = {name: outcome_counts[name] for name in OUTCOMES}

    add_verdict(result, environment, pool.time_limit)
    return result


def evaluate_or_reject(
    path: Path, pool: WorkerPool, seeds: range, greedy: bool = False
) -> Evaluation | RejectedFile:
    """Evaluate a file. What is wrong with it costs only its own result."""
    try:
        try:
            return evaluate_file(path, pool, seeds, greedy)
        except WorkerFailure:
            pool.close()  # new workers get one more attempt
            return evaluate_file(path, pool, seeds, greedy)
    except WorkerFailure:
        raise
    except Failure as failure:
        return RejectedFile(weights=str(path), error=str(failure), passed=False)


# ── Finding a class's files ───────────────────────────────────────────────────────────────────────

PICKLE_SUFFIXES = (".p", ".pkl", ".pickle", ".pck")
RUN_FILES = ("settings.json", "log.csv", "best.p")  # a run directory of any format has these
GENERATED_DIRECTORIES = ("runs", "__pycache__", "__MACOSX")  # none of these is a student


def expand_glob(pattern: str | Path) -> list[Path]:
    """The matches of *, ** and ?, which some shells leave to us. Brackets are only text."""
    matches = []
    if not os.path.lexists(pattern):
        with suppress(ValueError):  # whatever opens the path will say what is wrong with it
            matches = glob.glob(str(pattern).replace("[", "[[]"), recursive=True)

    return [Path(match) for match in sorted(matches)] or [Path(pattern)]


def list_directory(directory: Path) -> list[Path]:
    """What a directory holds, except hidden files. An unreadable directory holds nothing."""
    return [directory / name for name in sorted(glob.glob("*", root_dir=directory))]


def find_pickles(path: Path) -> list[Path]:
    """The pickles at or below a path, without the checkpoints in run directories below it."""
    if not os.path.isdir(path):
        return [path] if path.suffix.lower() in PICKLE_SUFFIXES else []

    pickles = []
    for child in list_directory(path):
        if not all(os.path.exists(child / name) for name in RUN_FILES):
            pickles += find_pickles(child)
    return pickles


def find_submissions(path: Path) -> list[Path]:
    """A path for each row of the results. A subdirectory with no pickle is a row itself."""
    paths = []
    for child in list_directory(path) if os.path.isdir(path) else []:
        is_student = os.path.isdir(child) and child.name not in GENERATED_DIRECTORIES
        paths += find_pickles(child) or ([child] if is_student else [])

    return paths or [path]


def find_weights_files(pattern: str) -> list[Path]:
    """The files that a pattern matches, each once, with directories replaced by their rows."""
    paths = [path for match in expand_glob(pattern) for path in find_submissions(match)]
    return list(dict.fromkeys(paths))


# ── --eval: one file, or a class's files ──────────────────────────────────────────────────────────

CSV_COLUMNS = (
    *("weights", "env", "episodes", "mode", "mean", "std", "min", "max", "standard_error"),
    *("passed", *OUTCOMES, "no_verdict", "error"),
)


class EvaluationConfig(NamedTuple):
    """The settings of --eval, and what they resolve to."""

    settings: Settings
    environment: Environment
    seeds: range
    paths: list[Path]
    is_table: bool  # whether several files or a directory were given


def resolve_evaluation(settings: Settings) -> EvaluationConfig:
    """Find the files, and fail now for whatever could not be done with them."""
    reject_flags(settings.given(), TRAINING_SETTINGS, "is only for training")
    environment = inspect_environment(settings.env, settings.env_kwargs, settings.max_steps)

    patterns = settings.weights or [str(environment.default_weights_path)]
    paths = [path for pattern in patterns for path in find_weights_files(pattern)]
    is_table = len(paths) > 1 or os.path.isdir(patterns[0])
    validate_outputs(settings, environment, paths)

    seeds = get_evaluation_seeds(settings.seed, settings.episodes)
    return EvaluationConfig(settings, environment, seeds, paths, is_table)


def validate_outputs(settings: Settings, environment: Environment, paths: list[Path]) -> None:
    """Fail unless --gif, --render and --csv can work, and can overwrite no weights."""
    name = environment.name
    render_modes = environment.render_modes

    if (settings.gif or settings.render) and len(paths) > 1:
        raise Failure("--weights takes only one file for --gif and --render")
    if settings.gif and "rgb_array" not in render_modes:
        raise Failure(f"--gif needs the render mode rgb_array, which {name} does not have")
    if settings.render and not {"rgb_array", "human"} & set(render_modes):
        raise Failure(f"--render needs the render mode human or rgb_array, and {name} has neither")

    if settings.gif and not os.path.realpath(settings.gif).lower().endswith(".gif"):
        raise Failure(f"--gif should be a name that ends in .gif (got {settings.gif})")

    for flag, path in [("--gif", settings.gif), ("--csv", settings.csv)]:
        if path:
            validate_writable(path)
            target = path.resolve()
            is_input = any(each.exists() and each.resolve() == target for each in paths)
            if is_input or target.suffix.lower() in PICKLE_SUFFIXES:
                raise Failure(f"{flag} would overwrite the weights in {path}")


def run_evaluation(
    config: EvaluationConfig, on_result: Callable[[Any], None] = lambda result: None
) -> list[Evaluation | RejectedFile]:
    """Evaluate every file on the same episodes, and write or show what was asked for."""
    settings, environment, seeds, paths, _ = config
    results: list[Evaluation | RejectedFile] = []

    with ExitStack() as stack:
        if settings.csv:
            stack.callback(save_grades, settings.csv, paths, results)

        pool = stack.enter_context(closing(WorkerPool(environment, settings.workers, len(seeds))))
        with suppress(WorkerFailure):  # a dead worker is dealt with below
            list(pool.map(validate_reset_and_step, seeds[:1]))

        for path in paths:
            result = evaluate_or_reject(path, pool, seeds, settings.greedy)
            if "error" not in result and settings.gif:
                record_gif(settings.gif, load_weights(path, environment), config)
                result["gif"] = str(settings.gif)
            if "error" not in result and settings.render:
                render_episodes(load_weights(path, environment), config)

            results.append(result)
            on_result(result)

    return results


def save_grades(
    csv_path: Path, paths: list[Path], results: list[Evaluation | RejectedFile]
) -> None:
    """Write a row for each path, even if grading was stopped. That replaces no earlier CSV."""
    error = "not graded, since grading was stopped"
    ungraded = [{"weights": str(path), "error": error} for path in paths[len(results) :]]
    if ungraded and csv_path.exists():
        csv_path = csv_path.with_stem(f"{csv_path.stem}-partial")

    write_results_csv(csv_path, [*results, *ungraded])
    if ungraded:
        summary = f"{len(results):,} of {len(paths):,} files were graded"
        print_message(f"{summary}: see {escape_control_characters(csv_path)}")


def write_results_csv(path: Path, results: Iterable[Any]) -> None:
    """Write a row for each file, in the form that a spreadsheet opens correctly."""
    buffer = io.StringIO()
    writer = csv.DictWriter(buffer, CSV_COLUMNS, extrasaction="ignore", quoting=csv.QUOTE_STRINGS)
    writer.writeheader()

    for result in results:
        row: dict[str, Any] = {**dict.fromkeys(CSV_COLUMNS), **result}
        if re.match(r"[-+=@\s]|[\d.,:/eE-]+$", row["weights"]):  # a formula, number or date
            row["weights"] = f"./{row['weights']}"
        writer.writerow(row | row.get("outcomes", {}))

    write_atomically(path, buffer.getvalue().encode("utf-8-sig", "backslashreplace"))


def replay(settings: Settings) -> Any:
    """What `--eval` does. Returns what --json prints: a dict, or a list for a table of files."""
    with preserve_process_state(settings.env):
        config = resolve_evaluation(settings)
        results = run_evaluation(config)

    if config.is_table:
        return results

    [result] = results
    if "error" in result:
        raise Failure(result["error"])
    return result


# ── Rendering: a GIF, or a window ─────────────────────────────────────────────────────────────────

GIF_EPISODES = 3
GIF_EPISODE_SECONDS = 20
GIF_FPS = 25  # at most; and for an environment that gives no rate, exactly
GIF_COLORS = 32
GIF_TICK_MS = 10  # the format's resolution


def add_step_callback(env: Env, callback: Callable[[], None]) -> Env:
    """The same environment, adapted to the policy, which also calls `callback` after every step."""

    def forward_reward(reward: Any) -> Any:
        callback()
        return reward

    return gym.wrappers.TransformReward(adapt_spaces(env), forward_reward)


def configure_sdl() -> Any:
    """A context for rendering: SDL prints an error if it has no runtime directory."""
    directory = os.environ.get("XDG_RUNTIME_DIR", tempfile.gettempdir())
    return override_environment_variables(XDG_RUNTIME_DIR=directory)


def record_frames(env: Env, weights: Weights, seed: int, greedy: bool) -> list[tuple[Any, float]]:
    """The start of an episode, as images and the seconds that each is to be shown for."""
    from PIL import Image

    fps = env.metadata.get("render_fps") or GIF_FPS
    stride = math.ceil(fps / GIF_FPS)
    step_indices = itertools.count()
    frames = []

    def capture_frame() -> None:
        pixels: Any = env.render()  # at every step, or the exhaust would not fade
        if next(step_indices) % stride == 0:
            image = Image.fromarray(pixels).quantize(GIF_COLORS, Image.Quantize.FASTOCTREE)
            frames.append((image, stride / fps))

    limited_env = gym.wrappers.TimeLimit(env, math.ceil(GIF_EPISODE_SECONDS * fps))
    collect_episode(add_step_callback(limited_env, capture_frame), weights, seed, greedy)
    return frames


def record_gif(path: Path, weights: Weights, config: EvaluationConfig) -> None:
    """Record the first few episodes in real time."""
    environment = config.environment
    options = {"render_mode": "rgb_array", "max_episode_steps": environment.time_limit}

    frames = []
    for seed in config.seeds[:GIF_EPISODES]:
        with configure_sdl(), environment.open(seed, **options) as env:
            frames += record_frames(env, weights, seed, config.settings.greedy)

    # Round the timestamps and not the durations, so that the errors do not accumulate.
    images, seconds = zip(*frames, strict=True)
    ticks = np.round(np.cumsum([0, *seconds]) * 1000 / GIF_TICK_MS)
    durations = (np.diff(ticks) * GIF_TICK_MS).tolist()

    buffer = io.BytesIO()
    first, *others = images
    first.save(buffer, "GIF", save_all=True, append_images=others, duration=durations, loop=0)
    write_atomically(path, buffer.getvalue())


def render_episodes(weights: Weights, config: EvaluationConfig) -> None:
    """Show episodes in real time, until they run out, the window is closed or Ctrl-C comes."""
    import pygame

    def poll_window() -> None:
        if any(event.type == pygame.QUIT for event in pygame.event.get()):
            raise KeyboardInterrupt

    environment = config.environment
    options = {"render_mode": "human", "max_episode_steps": environment.time_limit}

    with configure_sdl(), ExitStack() as stack, suppress(KeyboardInterrupt):
        stack.callback(pygame.display.quit)
        with wrap_errors("open a window (--gif FILE needs no display)", pygame.error):
            pygame.display.init()
            if pygame.display.get_driver() in ("offscreen", "dummy"):  # SDL's invisible displays
                raise pygame.error("there is no display")

        # One environment serves every episode, since closing it closes the window.
        with environment.open(config.seeds[0], **options) as env:
            polling_env = add_step_callback(env, poll_window)
            for number, seed in enumerate(config.seeds, start=1):
                seed_global_generators(seed)
                episode = collect_episode(polling_env, weights, seed, config.settings.greedy)
                outcome = classify_outcome(episode, environment).replace("_", " ")
                print_message(f"Episode {number}: {episode.total_reward:.1f}, {outcome}")


# ── Resolving the settings of a training run ──────────────────────────────────────────────────────

MAX_BASELINE_INPUTS = 64  # the time of its fit grows with the cube of this
INITIALIZATION_SETTINGS = {"hidden", "head_start", "last_layer_start", "start_draws"}


class TrainingConfig(NamedTuple):
    """The settings of a training run, and what they resolve to."""

    settings: Settings
    environment: Environment
    hyper: ProgramHyperparameters
    resumed_weights: Weights | None
    weights_path: Path


def resolve_training(settings: Settings) -> TrainingConfig:
    """Resolve every setting, and fail now for whatever would be ignored or would fail later."""
    given = settings.given()
    reject_flags(given, EVALUATION_SETTINGS, "is only for --eval")
    environment = inspect_environment(settings.env, settings.env_kwargs, settings.max_steps)

    path, *other_paths = settings.weights or [str(environment.default_weights_path)]
    if other_paths:
        raise Failure("--weights takes only one file for training")
    validate_writable(path)

    resumed_weights = load_weights(settings.resume, environment) if settings.resume else None
    hyper = resolve_hyperparameters(settings.algorithm, given, environment, resumed_weights)
    config = TrainingConfig(settings, environment, hyper, resumed_weights, Path(path))

    reject_unused_flags(config)
    validate_sizes(config)
    if hyper.mirror:
        validate_symmetry(config)
    return config


def adapt_to_environment(algorithm: str, environment: Environment) -> dict[str, Any]:
    """The algorithm's hyperparameters, without those of the lander's that do not apply."""
    values = dict(ALGORITHMS[algorithm])
    if "pass" not in environment.thresholds:
        values["validate_above"] = values["stop_at"] = environment.solved_threshold
        values["abandon_below"] = -math.inf
    if environment.is_lander:
        return values

    return values | {
        "baseline": values["baseline"] and environment.input_count <= MAX_BASELINE_INPUTS,
        "mirror": False,
        "input_scale": (1,) * environment.input_count,
        "input_centre": (0,) * environment.input_count,
        "head_start": (0,) * environment.action_count,
        "validation_episodes": 50,
        "ppo_entropy": 0.03,  # sparse rewards need more exploration than the lander's
    }


def resolve_hyperparameters(
    algorithm: str, given: dict[str, Any], environment: Environment, resumed: Weights | None
) -> ProgramHyperparameters:
    """The algorithm's values, adapted to the environment, and overridden by what was given."""
    values = adapt_to_environment(algorithm, environment)
    if "episodes" in given:
        values["step_budget"] = values["stop_at"] = math.inf
    if resumed:
        values["hidden"] = get_hidden_sizes(resumed)
        values["mirror"] = values["mirror"] and is_symmetric(resumed)  # or it would damage them

    # The usual learning rate would saturate wider layers.
    relative_width = max(given.get("hidden", values["hidden"])) / max(Hyperparameters().hidden)
    values["learning_rate"] /= max(1, relative_width)

    values |= {name: given[name] for name in values if name in given}
    return ProgramHyperparameters.model_construct(**values)  # validation would refuse infinity


def is_symmetric(weights: Weights) -> bool:
    """Whether a lander's policy is its own reflection."""
    return all(map(np.allclose, weights, symmetrize_weights(weights), strict=True))


def reject_unused_flags(config: TrainingConfig) -> None:
    """Fail for a setting that the other settings would leave without effect."""
    given = config.settings.given()
    hyper = config.hyper

    if config.resumed_weights:
        reject_flags(given, INITIALIZATION_SETTINGS, "has no meaning with --resume")
    else:
        reject_flags(given, ["resumed_spread"], "is only for --resume")

    if config.settings.algorithm == "actor-critic":
        reject_flags(given, ["discount_from", "baseline"], "has no meaning with the actor-critic")
    else:
        ppo_settings = [name for name in given if name.startswith("ppo_")]
        reject_flags(given, ppo_settings, "is only for --algorithm actor-critic")

    if config.settings.algorithm == "plain" and hyper.baseline:
        raise Failure("--baseline is only for --algorithm reinforce")
    if not hyper.baseline:
        reject_flags(given, ["baseline_episodes"], "has no meaning without the baseline")
    if hyper.decay_to == 1:
        reject_flags(given, ["decay_steps"], "has no meaning while --decay-to is 1")

    if min(hyper.validate_above, hyper.stop_at) == math.inf:
        names = ["abandon_below", *([] if config.resumed_weights else ["validation_episodes"])]
        reject_flags(given, names, "needs a reward threshold to validate at; give --validate-above")


def validate_sizes(config: TrainingConfig) -> None:
    """Fail for a hyperparameter whose size does not suit the environment."""
    hyper = config.hyper
    input_count = config.environment.input_count
    action_count = config.environment.action_count

    sizes = {"input_scale": input_count, "input_centre": input_count, "head_start": action_count}
    for name, size in sizes.items():
        if len(getattr(hyper, name)) != size:
            raise Failure(f"{format_flag(name)} should be {size} numbers for this environment")

    if hyper.baseline and input_count > MAX_BASELINE_INPUTS:
        raise Failure(f"--baseline takes up to {MAX_BASELINE_INPUTS} inputs, not {input_count:,}")

    if estimate_file_size([input_count, *hyper.hidden, action_count]) > MAX_FILE_MB * 2**20:
        raise Failure(
            f"{input_count:,} inputs and {hyper.hidden[0]:,} units would make a weights file over"
            f" the limit of {MAX_FILE_MB} MB; give a smaller --hidden"
        )


def validate_symmetry(config: TrainingConfig) -> None:
    """Fail for whatever symmetrizing the policy would silently change."""
    hyper = config.hyper
    if not config.environment.is_lander:
        raise Failure("--mirror is only for the lander")
    if config.resumed_weights and not is_symmetric(config.resumed_weights):
        raise Failure("--mirror has no meaning with --resume of weights that are not symmetric")

    reflections = {
        "input_scale": np.abs(REFLECT_INPUTS),
        "input_centre": REFLECT_INPUTS,
        "head_start": get_output_reflection(len(hyper.head_start)),
    }
    for name, reflection in reflections.items():
        values = getattr(hyper, name)
        if not np.array_equal(values, reflection @ values):
            flag = format_flag(name)
            raise Failure(f"{flag} should be left-right symmetric, or give --no-mirror")


# ── Input normalization for other environments ────────────────────────────────────────────────────

SURVEY_SEEDS = range(20)  # the same for every run, so that its seeds share their hyperparameters
SURVEY_TIME_LIMIT = 500
LOOSE_BOUNDS_RATIO = 100  # bounds that are this many times wider than the data say nothing
MIN_SPAN = 4  # an input whose bounds span from this ...
MAX_SPAN = 60  # ... to this is learned well as it is


def start_survey(pool: WorkerPool) -> Iterator[Episode]:
    """Start short episodes with uniformly random actions."""
    environment = pool.environment
    action_count = environment.action_count
    weights = [np.zeros((environment.input_count, action_count)), np.zeros(action_count)]

    options = {"weights": weights, "time_limit": min(environment.time_limit, SURVEY_TIME_LIMIT)}
    return map(Episode._make, pool.map(collect_episode_in_new_env, SURVEY_SEEDS, **options))


def compute_centre_and_scale(low: float, high: float, observed: Array) -> tuple[float, float]:
    """How to remove one input's units, from its bounds and its observed values."""
    are_bounds_loose = high - low > LOOSE_BOUNDS_RATIO * (np.ptp(observed) or 1)
    if are_bounds_loose:
        low = float(observed.min())
        high = float(observed.max())

    centre = 0.0 if low <= 0 <= high else (low + high) / 2
    span = high - low

    if span == 0 or (MIN_SPAN <= span <= MAX_SPAN and not are_bounds_loose):
        return centre, 1.0
    return centre, MIN_SPAN / span


def add_input_normalization(config: TrainingConfig, survey: Iterable[Episode]) -> TrainingConfig:
    """Fill in the centre and the scale of each input, unless the user gave them."""
    observed = np.concatenate([episode.observations for episode in survey], dtype=float)
    bounds: Any = gym.spaces.flatten_space(config.environment.observation_space)

    columns = zip(bounds.low.tolist(), bounds.high.tolist(), observed.T, strict=True)
    centres, scales = zip(*itertools.starmap(compute_centre_and_scale, columns), strict=True)

    values = {
        "input_centre": config.settings.input_centre or centres,
        "input_scale": config.settings.input_scale or scales,
    }
    return config._replace(hyper=config.hyper.model_copy(update=values))


# ── The run directory: the record of one training run ─────────────────────────────────────────────

RUNS_DIRECTORY = Path("runs")
RUN_FORMAT = 3
LOG_COLUMNS = ("kind", "episode", "score", "env_steps", "seconds")
METRIC_COLUMNS = (  # any other metric that an update returns follows these
    *("episode", "loss", "entropy", "gradient_norm", "learning_rate", "episode_length"),
    "explained_variance",
)
INCIDENTAL_SETTINGS = ("seed", "workers", "weights")  # they do not make another experiment
MAX_VALUE_LENGTH = 24  # of one setting's value in a directory's name
MAX_NAME_LENGTH = 100  # of a directory's name, which leaves room within Windows's 260 for a path
DIAGNOSIS_EPISODES = 30  # enough to tell that there is nothing to learn from
SOURCE = Path(__file__).read_bytes()  # now, since it may be edited before `train` is called


def compute_code_hash() -> str:
    """A short hash of this script's code, without its comments, docstrings and layout."""
    return compute_checksum(ast.dump(ast.parse(SOURCE, optimize=2)))


def format_run_name(given: dict[str, Any]) -> str:
    """The time and the flags that were given, in characters that are safe on every platform."""
    parts = [time.strftime("%Y%m%d-%H%M%S")]

    for name in sorted(given, key=lambda name: (name in INCIDENTAL_SETTINGS, name != "env", name)):
        text = " ".join(format_arguments({name: given[name]})).removeprefix("--")
        safe_text = re.sub(r"[^A-Za-z0-9.-]+", "-", text)
        parts.append(truncate_name(safe_text, len(name) + MAX_VALUE_LENGTH))

    return truncate_name("_".join(parts), MAX_NAME_LENGTH)


def truncate_name(name: str, length: int) -> str:
    """The name without its middle, if it is too long, and without a final dot, as on Windows."""
    if len(name) > length:
        name = name[: length // 2] + "-" + name[-length // 2 + 1 :]
    return name.rstrip(".-")


def create_run_directory(name: str) -> Path:
    """Make a directory that no other run has, even one that starts in the same second."""
    with wrap_errors(f"write {RUNS_DIRECTORY}"):
        RUNS_DIRECTORY.mkdir(exist_ok=True)

        directory = RUNS_DIRECTORY / name
        for number in itertools.count(2):
            with suppress(FileExistsError):
                directory.mkdir()
                break
            directory = RUNS_DIRECTORY / f"{name}_{number}"

    return directory


class RunLogger(History):
    """A training run's history, which also keeps its directory and its progress up to date."""

    def __init__(self, config: TrainingConfig, pool: WorkerPool) -> None:
        super().__init__()
        self.config = config
        self.pool = pool
        self.start_time = time.time()

        self.metrics: list[dict[str, float]] = []  # of each update
        self.initial = self.best  # the weights that the run started from
        self.show_progress: Callable[[float, str], None] = lambda fraction, text: None

        self.directory = create_run_directory(format_run_name(config.settings.given()))
        self.best_path = self.directory / "best.p"

        self.write_settings()
        self.append_rows("log.csv", [LOG_COLUMNS])
        self.append_rows("metrics.csv", [])  # its columns are known after the first update

    @property
    def elapsed_seconds(self) -> float:
        """How long the run has taken."""
        return round(time.time() - self.start_time, 3)

    @property
    def overall_best(self) -> Checkpoint:
        """The best checkpoint, or the initial weights until they are beaten."""
        return max(self.initial, self.best, key=get_mean_return)

    def write_settings(self) -> None:
        """Write settings.json."""
        config = self.config
        settings = dict(config.settings) | dict(config.hyper)
        metadata = {
            "format": RUN_FORMAT,
            "code_hash": compute_code_hash(),
            "started": self.start_time,
            "given": list(config.settings.given()),
            "task": config.environment.id,
            "solved_mark": config.environment.solved_threshold,
        }
        write_json(self.directory / "settings.json", settings | metadata)

    def append_rows(self, name: str, rows: Iterable[Sequence[Any]]) -> None:
        """Add rows to a CSV file."""
        path = self.directory / name
        with wrap_errors(f"write {path}"), open(path, "a", newline="") as file:
            csv.writer(file, lineterminator="\n").writerows(rows)

    def log_returns(self, kind: str, returns: Iterable[tuple[int, float]]) -> None:
        """Add a row to log.csv for each (episode, return)."""
        totals = (self.pool.step_count, self.elapsed_seconds)
        self.append_rows("log.csv", [(kind, *pair, *totals) for pair in returns])

    def log_metrics(self, metrics: Metrics) -> None:
        """Add a row to metrics.csv. A metric that is an array is averaged."""
        row = dict.fromkeys(METRIC_COLUMNS, math.nan)
        row |= {name: float(np.mean(value)) for name, value in metrics.items()}
        row["episode"] = len(self.returns)
        self.metrics.append(row)

        columns = list(self.metrics[0])
        if len(self.metrics) == 1:
            self.append_rows("metrics.csv", [columns])

        values = [row.get(name, math.nan) for name in columns]
        self.append_rows("metrics.csv", [["" if math.isnan(each) else each for each in values]])

    def record_update(self, weights: Weights, batch: list[Episode], metrics: Metrics) -> None:
        """Record a batch of training episodes, and the update that it gave."""
        previous_count = len(self.returns)
        super().record_update(weights, batch, metrics)
        self.log_returns("training", enumerate(self.returns[previous_count:], previous_count + 1))

        episode_length = fmean(len(episode.actions) for episode in batch)
        self.log_metrics(metrics | {"episode_length": episode_length})

        is_diagnosis_due = previous_count < DIAGNOSIS_EPISODES <= len(self.returns)
        if is_diagnosis_due and (advice := self.diagnose_learning()):
            print_message(f"warning: after {len(self.returns):,} episodes: {advice}")

        self.show_progress(*self.describe_progress())

    def record_initial_weights(self, checkpoint: Checkpoint) -> None:
        """Save the weights that the run starts from. Resumed ones have a mean return to beat."""
        self.initial = checkpoint
        self.report_checkpoint(checkpoint)

    def report_checkpoint(self, checkpoint: Checkpoint) -> None:
        """Log a checkpoint, and save it if it is the best so far."""
        if not is_finite(checkpoint.weights):
            raise Failure("training diverged: the weights are no longer finite")

        if checkpoint.is_validated:
            self.log_returns("validation", [(checkpoint.episode, checkpoint.mean_return)])
        if checkpoint is self.overall_best:
            self.save_checkpoint(checkpoint)

    def save_checkpoint(self, checkpoint: Checkpoint) -> None:
        """Make these the run's best weights."""
        path = self.directory / f"episode-{checkpoint.episode}.p"
        save_weights(path, checkpoint.weights)
        write_atomically(self.best_path, path.read_bytes())

    def describe_progress(self) -> tuple[float, str]:
        """The fraction of the budget that is spent, and the returns so far."""
        hyper = self.config.hyper
        episode_count = len(self.returns)
        fraction = max(self.pool.step_count / hyper.step_budget, episode_count / hyper.episodes)

        text = f"episode {episode_count:,}, training mean {format_number(self.training_mean)}"
        if math.isfinite(self.overall_best.mean_return):
            text += f", best checkpoint {format_number(self.overall_best.mean_return)}"
        return min(fraction, 1), text

    def diagnose_learning(self) -> str | None:
        """Why the episodes so far gave nothing to learn from, if that is so."""
        returns = self.returns
        reasons = []

        if returns and not any(row["gradient_norm"] for row in self.metrics):
            reasons.append("Every gradient was zero, so the weights did not change.")
            if self.config.settings.algorithm != "actor-critic":
                reasons.append(
                    "Unless you have edited the update, the returns were constant within each"
                    " episode, and normalizing erased them. Try --algorithm actor-critic."
                )

        threshold = self.config.environment.solved_threshold
        if len(returns) > 1 and min(returns) == max(returns) < threshold:
            reasons.append(
                "Every episode had the same return, which left nothing to learn from."
                " Try a larger --max-steps."
            )

        return " ".join(reasons) or None


# ── Resuming ──────────────────────────────────────────────────────────────────────────────────────

SELECTION_EPISODES = 200


def derive_resume_seed(seed: int, weights: Weights) -> int:
    """A seed that gives other episodes than the run that trained `weights` had, with any `seed`."""
    checksum = zlib.crc32(np.concatenate(weights, axis=None).tobytes())
    return seed + 2**64 * (checksum + 1)  # beyond every value of --seed


def validate_resumed_weights(
    weights: Weights, pool: WorkerPool, hyper: ProgramHyperparameters, seed: int
) -> tuple[Checkpoint, Weights]:
    """The checkpoint for resumed weights, and a copy of them that explores enough to train."""
    seeds = get_episode_seeds(seed, VALIDATION)[: hyper.validation_episodes]
    episodes = pool.collect_rollouts(weights, seeds)
    logits = np.concatenate([compute_logits(weights, each.observations) for each in episodes])

    # `limit_logits` would also change ordinary weights, for which its bound can be loose.
    peak = float(np.abs(logits).max())
    if peak > MAX_LOGIT:
        limited_weights = scale_logits(weights, 0.9 * MAX_LOGIT / peak)
        return validate_resumed_weights(limited_weights, pool, hyper, seed)

    validation_mean = fmean(episode.total_reward for episode in episodes)
    checkpoint = Checkpoint(weights, 0, validation_mean, is_validated=True)

    max_std = hyper.resumed_spread
    std = float(logits.std(axis=1).mean())
    return checkpoint, scale_logits(weights, max_std / max(std, max_std))


def resume_training(weights: Weights, logger: RunLogger) -> Checkpoint:
    """Train on from `weights`, which are kept unless they are beaten on new episodes."""
    config = logger.config
    pool = logger.pool
    seed = derive_resume_seed(config.settings.seed, weights)

    resumed, exploring_weights = validate_resumed_weights(weights, pool, config.hyper, seed)
    logger.record_initial_weights(resumed)
    if resumed.mean_return >= config.hyper.stop_at:
        return resumed

    trained = train_policy(exploring_weights, logger, seed)

    pool.time_limit = config.environment.verdict_time_limit
    unused_seeds = get_episode_seeds(seed, VALIDATION)[MAX_EPISODES:]
    seeds = unused_seeds[:SELECTION_EPISODES]
    return select_checkpoint([resumed, trained], pool, seeds)


def format_resume_advice(logger: RunLogger) -> str:
    """Where a stopped run's weights are, and the command that continues from them."""
    if not logger.best_path.exists():
        return f"No weights had been saved yet. The log is in {logger.directory}."

    given = logger.config.settings.given().items()
    settings = {name: value for name, value in given if name not in INITIALIZATION_SETTINGS}
    command = format_command(*format_arguments(settings | {"resume": logger.best_path}))

    saved = "Only the initial weights are saved"
    if episode := logger.overall_best.episode:
        saved = f"The best weights so far, after {episode:,} episodes, are saved"
    return f"{saved}. To continue from them:\n  {command}"


# ── Training, from new or resumed weights ─────────────────────────────────────────────────────────


def choose_initial_weights(
    collector: RolloutCollector, hyper: ProgramHyperparameters, seed: int
) -> Weights:
    """Initial weights, resampled while the first batch's returns are equal and teach nothing."""
    rng = np.random.default_rng(seed)
    seeds = get_episode_seeds(seed, TRAINING)[: min(hyper.batch_size, hyper.episodes)]

    for _ in range(hyper.start_draws):
        weights = sample_initial_weights(rng, hyper)
        step_count = collector.step_count
        returns = {episode.total_reward for episode in collector.collect_rollouts(weights, seeds)}

        if len(returns) > 1 or len(seeds) == 1 or collector.step_count >= hyper.step_budget:
            break

    collector.step_count = step_count  # `learn` collects the last batch again, and counts it
    return weights


def train_policy(weights: Weights, logger: RunLogger, seed: int) -> Checkpoint:
    """Run `learn` from these weights, and show its progress."""
    import tensorflow as tf

    config = logger.config
    algorithm = ActorCritic if config.settings.algorithm == "actor-critic" else Reinforce

    # On a graph this small, handing operations to another thread doubles the time of an update.
    executor = tf.experimental.function_executor_type("SINGLE_THREADED_EXECUTOR")
    with executor, open_progress() as logger.show_progress:
        return learn(algorithm(weights, config.hyper), logger.pool, logger, seed)


def start_training(logger: RunLogger) -> Checkpoint:
    """Train from new or resumed weights, and return the checkpoint to keep."""
    config = logger.config
    if config.resumed_weights:
        return resume_training(config.resumed_weights, logger)

    weights = choose_initial_weights(logger.pool, config.hyper, config.settings.seed)
    logger.record_initial_weights(Checkpoint(limit_logits(weights), episode=0))
    return train_policy(weights, logger, config.settings.seed)


# ── The verdict, and which weights file to keep ───────────────────────────────────────────────────

RELATIVE_TOLERANCE = 0.1  # a default file that leads by more than this of its mean is kept


class TrainingSummary(TypedDict):
    """How a run went, and where its weights are, as --json prints it."""

    weights: str
    run_dir: str
    env: str
    algorithm: str
    seed: int
    episodes: int
    env_steps: int  # of training and validation
    seconds: float
    best_score: float  # the best checkpoint's mean return
    best_at_episode: int
    chosen_at_episode: int  # differs from the best only in a resumed run
    solved_at_episode: int | None
    score: float  # the chosen weights' mean return, as --eval gives it
    previous_score: float | None  # of the file that was there before, on the same episodes
    marks: dict[str, float]  # the reward thresholds
    passed: bool | None
    already_good: bool
    nothing_to_learn: bool
    advice: NotRequired[str]  # why there was nothing to learn, and what to try
    no_verdict: NotRequired[str]  # why `passed` is None
    previous: NotRequired[str]  # the backup of the file that was replaced
    left_alone: NotRequired[str]  # the file that was not replaced,
    replay: NotRequired[str]  # and the command that evaluates the new weights instead


def build_summary(
    logger: RunLogger, chosen: Checkpoint, new: Evaluation, previous: Evaluation | RejectedFile
) -> TrainingSummary:
    """The summary of a run whose weights are still only in its directory."""
    config = logger.config
    environment = config.environment
    best = logger.overall_best
    advice = logger.diagnose_learning()

    summary = TrainingSummary(
        weights=str(logger.best_path),
        run_dir=str(logger.directory),
        env=environment.format_label(environment.time_limit),
        algorithm=config.settings.algorithm,
        seed=config.settings.seed,
        episodes=len(logger.returns),
        env_steps=logger.pool.step_count,
        seconds=logger.elapsed_seconds,
        best_score=best.mean_return,
        best_at_episode=best.episode,
        chosen_at_episode=chosen.episode,
        solved_at_episode=find_solved_episode(logger.returns, environment.solved_threshold),
        score=new["mean"],
        previous_score=None if "error" in previous else previous["mean"],
        marks=new["marks"],
        passed=new["passed"],
        already_good=not logger.returns,
        nothing_to_learn=advice is not None,
    )
    if advice:
        summary["advice"] = advice
    if "no_verdict" in new:
        summary["no_verdict"] = new["no_verdict"]
    return summary


def should_keep_file(previous: Evaluation | RejectedFile, new: Evaluation) -> bool:
    """Whether the default file is clearly better than a run's weights, or might be."""
    if "error" in previous:
        return os.path.exists(previous["weights"]) and new["passed"] is False
    if previous["passed"] and not new["passed"]:
        return True

    tolerance = min(previous["std"], RELATIVE_TOLERANCE * abs(previous["mean"]))
    return previous["mean"] - new["mean"] > tolerance


def install_weights(summary: TrainingSummary, path: Path) -> None:
    """Copy the run's weights to `path`, back up the file that was there, and note both."""
    if path.exists():
        backup_path = Path(summary["run_dir"], "previous.p")
        write_atomically(backup_path, path.read_bytes())
        summary["previous"] = str(backup_path)

    write_atomically(path, Path(summary["weights"]).read_bytes())
    summary["weights"] = str(path)


def format_replay_command(summary: TrainingSummary, given: dict[str, Any]) -> str:
    """The command that evaluates a run's own weights as its verdict did."""
    names = ["env", "env_kwargs", "seed", *(["max_steps"] if "no_verdict" in summary else [])]
    settings = {name: given[name] for name in names if name in given}
    return format_command("--eval", *format_arguments(settings | {"weights": summary["weights"]}))


def finish_run(logger: RunLogger, chosen: Checkpoint) -> TrainingSummary:
    """Evaluate the chosen weights beside the file that they would replace, and keep the better."""
    settings, environment, _, _, weights_path = logger.config
    logger.save_checkpoint(chosen)

    logger.pool.time_limit = environment.verdict_time_limit
    seeds = get_evaluation_seeds(settings.seed)
    new = evaluate_file(logger.best_path, logger.pool, seeds)
    previous = evaluate_or_reject(weights_path, logger.pool, seeds)

    summary = build_summary(logger, chosen, new, previous)
    if not settings.weights and should_keep_file(previous, new):
        summary["left_alone"] = str(weights_path)
        summary["replay"] = format_replay_command(summary, settings.given())
    else:
        install_weights(summary, weights_path)
    return summary


# ── A training run, from the settings to the verdict ──────────────────────────────────────────────


def run_training(
    config: TrainingConfig, load_tensorflow: Callable[[], None] = import_tensorflow
) -> TrainingSummary:
    """Train, save and plot. A run that is stopped says where its weights are."""
    pool = WorkerPool(config.environment, config.settings.workers, config.hyper.batch_size)
    with closing(pool):
        # The workers start, and run their first episodes, while this process imports TensorFlow.
        checks = pool.map(validate_reset_and_step, SURVEY_SEEDS[:1])
        needs_survey = not config.environment.is_lander and config.settings.algorithm != "plain"
        survey = start_survey(pool) if needs_survey else None
        load_tensorflow()

        list(checks)
        if survey:
            config = add_input_normalization(config, survey)

        logger = RunLogger(config, pool)
        try:
            chosen = start_training(logger)
            summary = finish_run(logger, chosen)
        except BaseException:
            pool.close()
            print_message(format_resume_advice(logger))
            with suppress(Exception):  # which must not hide what stopped the run
                plot_learning_curve(logger, logger.overall_best)
            raise

    try:
        write_json(logger.directory / "summary.json", summary)
        plot_learning_curve(logger, chosen)
    except BaseException:
        print_message(format_training_report(summary))
        raise

    return summary


def train(settings: Settings) -> TrainingSummary:
    """What `python lunar_lander.py` does. Returns what --json prints."""
    with preserve_process_state(settings.env):
        return run_training(resolve_training(settings))


# ── Reading run directories ───────────────────────────────────────────────────────────────────────

REQUIRED_COLUMNS = LOG_COLUMNS[:4]

type LogRow = tuple[Literal["training", "validation"], NonNegativeInt, FiniteFloat, NonNegativeInt]


class StoredSettings(pydantic.BaseModel, extra="allow"):
    """A run's settings.json. The fields with defaults are those that format 1 may lack."""

    env: str
    started: float
    env_kwargs: dict[str, Any] | None = None
    format: Literal[1, 2, 3] = 1
    given: tuple[str, ...] = ()
    task: str | None = None  # the environment's id
    solved_mark: float | None = None  # its reward threshold


class StoredSummary(pydantic.BaseModel, allow_inf_nan=False):
    """What a comparison reads from a finished run's summary.json."""

    score: float
    env_steps: int


class Series(NamedTuple):
    """The rows of one kind in a run's log.csv, in order."""

    episodes: Array
    returns: Array
    steps: Array


class Run(NamedTuple):
    """A training run, as its directory records it."""

    env_name: str
    experiment: dict[str, Any]  # every setting but the environment and the incidental ones
    given: tuple[str, ...]  # the names of the settings that the user chose
    seed: Any
    threshold: float
    training: Series
    validation: Series
    step_count: int
    mean_return: float | None
    has_summary: bool  # without one, `mean_return` is only the best in validation


def parse_number(text: str) -> float:
    """A JSON number, such that 400.0 and 400 give the same value and the same text."""
    number = float(text)
    return int(number) if number.is_integer() else number


def read_json(path: Path, model: Any) -> Any:
    """A JSON file in a run directory, validated against a pydantic model."""
    with wrap_errors(f"use {path.name}", (OSError, ValueError, RecursionError)):
        try:
            return model.model_validate(json.loads(path.read_bytes(), parse_float=parse_number))
        except pydantic.ValidationError as error:
            problem = error.errors()[0]
            raise ValueError(": ".join(map(str, [*problem["loc"], problem["msg"]]))) from None


def read_log_cells(path: Path) -> dict[int, list[str]]:
    """The REQUIRED_COLUMNS of each line of a log, by line number, however it was saved."""
    content = path.read_bytes()
    text = content.decode(json.detect_encoding(content), "replace").lower()
    header = re.search(r"^(?=.*kind)(?=.*episode).*", text, re.MULTILINE)  # it may follow a title
    if not header:
        raise ValueError(f"it has no header with the columns {', '.join(REQUIRED_COLUMNS)}")

    delimiter = max(",;\t|", key=header[0].count)
    lines = io.StringIO(text[header.start() :], newline=None)
    names, *rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    if rows and len(rows[-1]) < len(names) and not text.endswith("\n"):
        rows.pop()  # the run was killed while it wrote this line

    names = [name.strip().replace(" ", "_") for name in names]
    for name in REQUIRED_COLUMNS:
        if names.count(name) != 1:
            raise ValueError(f"it has {names.count(name)} columns named {name}; expected 1")

    cells = {}
    first_line_number = text.count("\n", 0, header.start()) + 2
    for line_number, row in enumerate(rows, first_line_number):
        record = dict(zip(names, row, strict=False))
        kind, episode, score, steps = (record.get(name, "").strip() for name in REQUIRED_COLUMNS)
        if delimiter == ";":  # as where the decimal separator is a comma
            score = score.replace(",", ".")
        if kind or episode or score or steps:
            cells[line_number] = [kind, episode, score, steps]

    return cells


def read_log(path: Path) -> tuple[Series, Series]:
    """The training rows and the validation rows of a log, each ordered by episode."""
    with wrap_errors(f"use {path.name}", (OSError, ValueError, csv.Error)):
        cells = read_log_cells(path)
        try:
            rows = pydantic.TypeAdapter(dict[int, LogRow]).validate_python(cells).values()
        except pydantic.ValidationError as error:
            problem: Any = error.errors()[0]
            line_number, index = problem["loc"]
            cell = f"{REQUIRED_COLUMNS[index]} {problem['input']!r:.80}"
            raise ValueError(f"line {line_number} has the {cell}: {problem['msg']}") from None

        training = build_series(rows, "training")
        for expected, actual in enumerate(map(int, training.episodes), start=1):
            if actual != expected:
                raise ValueError(f"training episode {min(actual, expected)} is missing or repeated")

    return training, build_series(rows, "validation")


def build_series(rows: Iterable[LogRow], kind: str) -> Series:
    """A log's rows of one kind, ordered by episode."""
    values = sorted(row[1:] for row in rows if row[0] == kind)
    return Series(*np.reshape(values, (-1, 3)).T)


def read_run(directory: Path) -> Run:
    """Read a run directory of any format, whether the run finished or was stopped."""
    with wrap_errors(f"read {directory}", (Failure, OSError, ValueError)):
        has_summary = "summary.json" in os.listdir(directory)
        stored = read_json(directory / "settings.json", StoredSettings)
        summary = read_json(directory / "summary.json", StoredSummary) if has_summary else None
        training, validation = read_log(directory / "log.csv")

    env_id = stored.task or stored.env.split(":")[-1]
    threshold = stored.solved_mark
    if threshold is None and env_id in gym.registry:
        threshold = gym.registry[env_id].reward_threshold

    settings = {"format": stored.format} | stored.model_extra
    settings["resume"] = bool(settings.get("resume"))  # each seed resumes a file of its own
    logged_step_count = int(max([0, *training.steps[-1:], *validation.steps[-1:]]))
    best_validation = max(validation.returns.tolist(), default=None)

    return Run(
        env_name=format_env_name(env_id, stored.env_kwargs),
        experiment={name: settings[name] for name in settings if name not in INCIDENTAL_SETTINGS},
        given=stored.given,
        seed=settings.get("seed"),
        threshold=math.inf if threshold is None else threshold,
        training=training,
        validation=validation,
        step_count=summary.env_steps if summary else logged_step_count,
        mean_return=summary.score if summary else best_validation,
        has_summary=has_summary,
    )


def compute_moving_average(returns: Any) -> Array:
    """For each episode, the mean of the last MEAN_WINDOW returns, or of all so far."""
    totals = np.concatenate([[0], np.cumsum(returns)])
    ends = np.arange(1, len(totals))
    starts = np.maximum(ends - MEAN_WINDOW, 0)
    return np.asarray((totals[ends] - totals[starts]) / (ends - starts))


def find_solved_episode(returns: Any, threshold: float) -> int | None:
    """The first episode at which the last MEAN_WINDOW returns averaged the threshold."""
    [indices] = np.nonzero(compute_moving_average(returns)[MEAN_WINDOW - 1 :] >= threshold)
    return int(indices[0]) + MEAN_WINDOW if len(indices) else None


def is_run_directory(path: Path) -> bool:
    """Whether to read a path as a run. One that is missing or unreadable should be reported."""
    try:
        return not {"settings.json", "log.csv"}.isdisjoint(os.listdir(path))
    except NotADirectoryError:
        return False
    except OSError, ValueError:
        return True


# ── --plot: comparing runs ────────────────────────────────────────────────────────────────────────

PRESET_SETTINGS = ("format", "code_hash", "algorithm")  # these decide every other default

type Groups = dict[str, list[Run]]  # the runs of each experiment on one environment, by label


class GroupSummary(TypedDict):
    """The statistics of one experiment's runs, as --json prints them."""

    env: str
    label: str
    runs: int
    seeds: list[Any]
    median: float | None
    min: float | None
    max: float | None
    validation_only: int  # how many of the runs have no final evaluation
    env_steps: float  # the median
    solved: int  # how many of the runs
    solved_at_episode: float | None  # the median, if most were solved


def find_differing_settings(runs: list[Run]) -> set[str]:
    """The names of the settings that are not the same in all of these runs."""
    names = set().union(*(run.experiment for run in runs))
    return {name for name in names if len({repr(run.experiment.get(name)) for run in runs}) > 1}


def group_runs(runs: list[Run]) -> Groups:
    """Group one environment's runs, under labels made of the settings that tell them apart."""
    runs_by_preset: Groups = {}
    for run in runs:
        preset = describe_settings(run.experiment, PRESET_SETTINGS)
        runs_by_preset.setdefault(preset, []).append(run)

    differing = find_differing_settings(runs)
    groups: Groups = {}
    for preset_runs in runs_by_preset.values():
        # Between presets most defaults differ, or do not apply, so a label omits those.
        chosen = set(PRESET_SETTINGS).union(*(run.given for run in preset_runs))
        if "hidden" in chosen or "resume" in chosen:  # the width sets the default learning rate
            chosen.add("learning_rate")
        shown = (chosen & differing) | find_differing_settings(preset_runs)

        all_names = itertools.chain(PRESET_SETTINGS, *(run.experiment for run in preset_runs))
        names = [name for name in dict.fromkeys(all_names) if name in shown] or ["algorithm"]
        for run in preset_runs:
            groups.setdefault(describe_settings(run.experiment, names), []).append(run)

    return {label: drop_repeated_runs(group) for label, group in groups.items()}


def drop_repeated_runs(runs: list[Run]) -> list[Run]:
    """One of a group's runs for each seed: the one that got furthest."""
    repeats: dict[str, list[Run]] = {}
    for run in runs:
        identity = [run.seed]
        if run.experiment.get("resume") or "code_hash" not in run.experiment:
            # Its initial weights or its code are unknown, so only its returns can show a repeat.
            identity += [run.training.returns.tolist(), run.validation.returns.tolist()]
        repeats.setdefault(repr(identity), []).append(run)

    return [
        max(same, key=lambda run: (run.has_summary, run.step_count)) for same in repeats.values()
    ]


def describe_settings(settings: dict[str, Any], names: Iterable[str]) -> str:
    """These settings as a label, such as "gamma 0.99, hidden 16 16"."""
    parts = []
    for name in names:
        value = settings.get(name)
        arguments = format_arguments({name: False if value is None else value})
        parts.append(" ".join(arguments).removeprefix("--"))

    return escape_control_characters(", ".join(parts))


def summarize_group(label: str, runs: list[Run]) -> GroupSummary:
    """A group's medians and its range."""
    means = [run.mean_return for run in runs if run.mean_return is not None]
    solved = [find_solved_episode(run.training.returns, run.threshold) or math.inf for run in runs]

    return GroupSummary(
        env=runs[0].env_name,
        label=label,
        runs=len(runs),
        seeds=[run.seed for run in runs],
        median=median(means) if means else None,
        min=min(means, default=None),
        max=max(means, default=None),
        validation_only=sum(not run.has_summary for run in runs),
        env_steps=median(run.step_count for run in runs),
        solved=sum(map(math.isfinite, solved)),
        solved_at_episode=median(solved) if math.isfinite(median(solved)) else None,
    )


def compare_runs(patterns: Iterable[Path]) -> tuple[list[GroupSummary], bool]:
    """Plot the comparison. Returns each group's summary, and whether every run could be read."""
    paths = [path for pattern in patterns for path in expand_glob(pattern)]
    directories = {os.path.abspath(path): path for path in paths if is_run_directory(path)}

    runs_by_env: dict[str, list[Run]] = {}
    is_complete = True
    for directory in directories.values():
        try:
            run = read_run(directory)
            runs_by_env.setdefault(run.env_name, []).append(run)
        except Failure as failure:
            print_message(f"skipped: {escape_control_characters(failure)}")
            is_complete = False

    if not runs_by_env:
        raise Failure("--plot found no run to draw; give it run directories, as in runs/*")

    panels = [group_runs(runs) for runs in runs_by_env.values()]
    plot_comparison(panels)
    return [summarize_group(*group) for groups in panels for group in groups.items()], is_complete


def plot(folders: Any) -> list[GroupSummary]:
    """What `--plot` does with one path or pattern, or several. Returns what --json prints."""
    with wrap_errors("use that as run directories", TypeError):
        patterns = [Path(each) for each in ensure_list(folders)]

    with preserve_process_state():
        summaries, _ = compare_runs(patterns)
    return summaries


# ── Figures ───────────────────────────────────────────────────────────────────────────────────────

COMPARISON_PATH = RUNS_DIRECTORY / "comparison.png"
CURVE_POINT_COUNT = 400
LINE_STYLES = ("solid", "dashed", "dashdot", "dotted")  # for when the ten colors run out
CAPTION_WIDTH = 110  # characters
FIGURE_WIDTH = 10  # inches
TEXT_LINE_HEIGHT = 0.22  # inches
METRIC_TITLES = {
    "entropy": "Entropy (nats)",
    "gradient_norm": "Gradient norm",
    "episode_length": "Episode length (steps)",
}
FIGURE_STYLE = {
    "axes.grid": True,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlesize": "medium",
    "figure.constrained_layout.use": True,
    "grid.alpha": 0.3,
    "legend.frameon": False,
    "savefig.dpi": 130,
    "text.parse_math": False,  # a $ in a path is not a formula
}


@contextmanager
def open_figure(path: Path) -> Iterator[Any]:
    """A figure to draw on, which is written to `path` at the end of the `with` block."""
    import_matplotlib()
    from matplotlib import style
    from matplotlib.figure import Figure

    buffer = io.BytesIO()
    with wrap_errors(f"draw {path}", Exception), style.context(["default", FIGURE_STYLE]):
        warnings.filterwarnings("ignore", "Glyph")  # a letter that the font lacks becomes a box
        figure = Figure(figsize=(FIGURE_WIDTH, 6.5))
        yield figure
        figure.savefig(buffer, format="png")

    write_atomically(path, buffer.getvalue())


def wrap_caption(text: str) -> str:
    """A title or a label, in lines that fit the figure."""
    return textwrap.fill(escape_control_characters(text), CAPTION_WIDTH)


def draw_threshold(axes: Any, threshold: float) -> None:
    """A line at the reward threshold, if there is one."""
    if math.isfinite(threshold):
        label = f"reward threshold, {threshold:g}"
        axes.axhline(threshold, color="gray", linestyle="--", linewidth=1, label=label)


def draw_returns(axes: Any, run: Run, saved: Checkpoint) -> None:
    """One run's returns against its training episodes."""
    episodes, returns, _ = run.training
    if len(episodes):
        axes.plot(episodes, returns, ".", color="silver", markersize=2, label="episode return")
        axes.plot(episodes, compute_moving_average(returns), label=f"mean of {MEAN_WINDOW}")

    episodes, returns, _ = run.validation
    if len(episodes):
        axes.plot(episodes, returns, "C1o", markersize=4, label="validation mean")
    if math.isfinite(saved.mean_return):
        axes.plot(saved.episode, saved.mean_return, "C3D", label="saved checkpoint")

    draw_threshold(axes, run.threshold)
    axes.set(xlabel="Training episodes", ylabel="Return")
    if axes.lines:
        axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=5, columnspacing=1)


def plot_learning_curve(logger: RunLogger, saved: Checkpoint) -> None:
    """Write curve.png: a run's returns, above its diagnostics."""
    run = read_run(logger.directory)
    names = [name for name in run.given if name in run.experiment]
    settings = run.experiment | {"resume": logger.config.settings.resume}
    title = [run.env_name, describe_settings(settings, names), f"seed {run.seed}"]

    with open_figure(logger.directory / "curve.png") as figure:
        layout = [["returns"] * len(METRIC_TITLES), list(METRIC_TITLES)]
        axes = figure.subplot_mosaic(layout, height_ratios=[3, 1])
        figure.suptitle(wrap_caption(", ".join(filter(None, title))), fontsize="medium")
        draw_returns(axes["returns"], run, saved)

        episodes = [row["episode"] for row in logger.metrics]
        for name, metric_title in METRIC_TITLES.items():
            values = [row[name] for row in logger.metrics]
            axes[name].plot(episodes, values, linewidth=1, marker="." if len(values) == 1 else "")
            axes[name].set(title=metric_title, xlabel="Training episodes")


def draw_group(axes: Any, x_name: str, runs: list[Run], index: int, label: str) -> None:
    """The median of a group's moving averages against `x_name`, in a band for their range."""
    curves = [
        (getattr(run.training, x_name), compute_moving_average(run.training.returns))
        for run in runs
        if len(run.training.returns)
    ]
    if not curves:
        return

    # A run that has ended keeps its last value, so that the median does not jump.
    first = min(x[0] for x, _ in curves)
    last = max(x[-1] for x, _ in curves)
    grid = np.linspace(first, last, CURVE_POINT_COUNT)
    means = [np.interp(grid, x, y) for x, y in curves]

    color = f"C{index % 10}"
    line_style = LINE_STYLES[index // 10 % len(LINE_STYLES)]
    marker = "o" if first == last else ""  # a single batch makes no line
    axes.plot(grid, np.median(means, 0), color=color, ls=line_style, marker=marker, label=label)
    if len(curves) > 1:
        axes.fill_between(grid, np.min(means, 0), np.max(means, 0), facecolor=color, alpha=0.15)


def format_legend(groups: Groups) -> tuple[list[str], int]:
    """Each group's entry in a legend, and how many columns of them fit."""
    entries = [
        wrap_caption(f"{label} ({len(runs)} runs)" if len(runs) > 1 else label)
        for label, runs in groups.items()
    ]
    entry_width = max(20, *map(len, entries)) + 8
    return entries, max(1, CAPTION_WIDTH // entry_width)


def draw_panel(panel: Any, groups: Groups) -> None:
    """One environment's groups, against episodes and against steps."""
    from matplotlib.ticker import EngFormatter

    all_runs = list(itertools.chain(*groups.values()))
    entries, column_count = format_legend(groups)
    by_episodes, by_steps = panel.subplots(1, 2, sharey=True)

    for axes, x_name in [(by_episodes, "episodes"), (by_steps, "steps")]:
        for index, runs in enumerate(groups.values()):
            draw_group(axes, x_name, runs, index, entries[index])
        draw_threshold(axes, min(run.threshold for run in all_runs))

    y_label = f"Training return, mean of {MEAN_WINDOW} episodes\n(median and range of the runs)"
    by_episodes.set(xlabel="Training episodes", ylabel=y_label)
    by_steps.set(xlabel="Environment steps, with validation")
    by_steps.xaxis.set_major_formatter(EngFormatter(sep=""))

    panel.suptitle(wrap_caption(all_runs[0].env_name), fontsize="medium")
    handles, labels = by_steps.get_legend_handles_labels()
    if handles:
        panel.legend(handles, labels, loc="outside lower center", ncols=column_count)


def plot_comparison(panels: list[Groups]) -> None:
    """Write comparison.png, with a panel for each environment that is as tall as its legend."""
    heights = []
    for entries, column_count in map(format_legend, panels):
        line_count = sum(entry.count("\n") + 1 for entry in entries)
        heights.append(4.2 + TEXT_LINE_HEIGHT * math.ceil(line_count / column_count))

    with wrap_errors(f"write {RUNS_DIRECTORY}"):
        RUNS_DIRECTORY.mkdir(exist_ok=True)

    with open_figure(COMPARISON_PATH) as figure:
        figure.set_figheight(sum(heights))
        subfigures = figure.subfigures(len(panels), height_ratios=heights, squeeze=False)
        for panel, groups in zip(subfigures.flat, panels, strict=True):
            draw_panel(panel, groups)


# ── Reports ───────────────────────────────────────────────────────────────────────────────────────


def format_number(number: float | None) -> str:
    """A return, with more decimals if it is small."""
    if number is None:
        return ""
    return f"{number:.1f}" if abs(number) >= 1 or number == 0 else f"{number:.3g}"


def format_verdict(result: TrainingSummary | Evaluation) -> str:
    """The verdict's line in a report."""
    if result["passed"] is None:
        return f"Verdict:  none, since {result['no_verdict']}"

    name, threshold = next(iter(result["marks"].items()))
    verdict = "passes; it reaches" if result["passed"] else "fails; it falls short of"
    return f"Verdict:  {verdict} {threshold:g}, the {name} threshold"


def format_training_report(run: TrainingSummary) -> str:
    """The report of a training run."""
    cost = f"{run['episodes']:,} episodes: {run['env_steps']:,} steps in {run['seconds']:.0f} s"
    lines = [f"Trained on {run['env']} for {cost}."]

    if run["already_good"]:
        lines += ["The resumed weights met the goal. To train on, give --episodes or --stop-at."]
    if run["solved_at_episode"]:
        lines += [f"The training mean met Gym's threshold at episode {run['solved_at_episode']:,}."]
    if "advice" in run:
        lines += [run["advice"]]

    score = format_number(run["score"])
    flags = f"--eval --seed {run['seed']}"
    lines += [
        f"Chosen:   the weights after {run['chosen_at_episode']:,} episodes",
        f"Score:    {score} on {EVALUATION_EPISODES} unseen episodes, as {flags} gives it",
    ]
    if run["previous_score"] is not None:
        previous_score = format_number(run["previous_score"])
        previous_path = run.get("left_alone", run["weights"])
        lines += [f"Before:   {previous_score} for {previous_path}, on the same episodes"]

    lines += [format_verdict(run), f"Weights:  {run['weights']}", f"Log:      {run['run_dir']}"]
    if "previous" in run:
        lines += [f"The file that they replaced is now {run['previous']}."]
    if "left_alone" in run:
        is_unreadable = run["previous_score"] is None
        reason = "it cannot be evaluated and this run fails" if is_unreadable else "it is better"
        lines += [f"{run['left_alone']} is unchanged, as {reason}. To evaluate the new weights:"]
        lines += [f"  {run['replay']}"]

    return "\n".join(map(escape_control_characters, lines))


def format_evaluation_report(result: Evaluation) -> str:
    """The report of one file's evaluation."""
    mean = format_number(result["mean"])
    if result["standard_error"] is not None:
        mean += f" +/- {format_number(result['standard_error'])} (standard error)"

    extremes = f"from {format_number(result['min'])} to {format_number(result['max'])}"
    lines = [
        f"{result['weights']} on {result['env']}, {result['mode']} actions",
        f"Episodes: {result['episodes']:,}",
        f"Mean:     {mean}",
        f"Spread:   standard deviation {format_number(result['std'])}, {extremes}",
        format_verdict(result),
    ]

    outcomes = result.get("outcomes") or {"timed_out": result["timed_out"]}
    for name, count in outcomes.items():
        label = name.replace("_", " ")
        lines += [f"{count:8,}  {label} ({count / result['episodes']:.1%})"]

    if "gif" in result:
        lines += [f"Wrote {result['gif']}"]

    return "\n".join(map(escape_control_characters, lines))


def format_grading_cells(result: Evaluation | RejectedFile) -> list[str]:
    """One file's cells in the grading table."""
    if "error" in result:
        return [result["weights"], "", "", "", result["error"]]

    on_pad = ""
    if "outcomes" in result:
        on_pad = f"{result['outcomes']['at_rest_on_pad'] / result['episodes']:.1%}"

    verdicts = {True: "passes", False: "fails", None: f"none, since {result.get('no_verdict')}"}
    statistics = [format_number(result["mean"]), format_number(result["standard_error"])]
    return [result["weights"], *statistics, on_pad, verdicts[result["passed"]]]


def format_grading_row(cells: Sequence[str], name_width: int) -> str:
    """A row of the grading table, which is printed before the later results are known."""
    name, mean, standard_error, on_pad, verdict = map(escape_control_characters, cells)
    width = min(max(name_width, len("File")), MAX_NAME_LENGTH)
    return f"{name:{width}}  {mean:>8}  {standard_error:>14}  {on_pad:>10}  {verdict}"


def format_grading_header(config: EvaluationConfig, name_width: int) -> str:
    """What the files are evaluated on, and the titles of the columns."""
    label = config.environment.format_label(config.environment.time_limit)
    mode = "greedy" if config.settings.greedy else "sampled"
    title = f"{label}, {len(config.seeds):,} episodes each, {mode} actions"

    column_titles = ["File", "Mean", "Standard error", "On the pad", "Verdict"]
    row = format_grading_row(column_titles, name_width)
    return f"{escape_control_characters(title)}\n{row}\n{'-' * len(row)}"


def format_comparison_table(groups: list[GroupSummary], table_format: str = "simple") -> str:
    """A row for each group of runs."""
    rows = []
    for group in groups:
        solved = f"{group['solved']} of {group['runs']}"
        if group["solved_at_episode"]:
            solved += f", at episode {group['solved_at_episode']:,.0f}"

        extremes = f"{format_number(group['min'])} to {format_number(group['max'])}"
        row = {
            "Environment": escape_control_characters(group["env"]),
            "Group": group["label"],
            "Runs": group["runs"],
            "Seeds": len(set(map(str, group["seeds"]))),
            "Median final evaluation": format_number(group["median"])
            + ("*" if group["validation_only"] else ""),
            "Range": "" if group["median"] is None else extremes,
            "Steps": f"{group['env_steps']:,.0f}",
            "Solved": solved,
        }
        rows.append(row)

    table = tabulate(rows, "keys", table_format, disable_numparse=True)
    if any(group["validation_only"] for group in groups):
        table += "\n* A run with no final evaluation counts with its best in validation, if any."
    return table


# ── The command line ──────────────────────────────────────────────────────────────────────────────

TERMINATION_SIGNALS = [signal.SIGTERM] + ([] if sys.platform == "win32" else [signal.SIGHUP])
BROKEN_PIPE_STATUS = 141  # as for a process that SIGPIPE ends


def add_flag(group: Any, name: str) -> None:
    """Derive a setting's flag, its form and its help from its field."""
    field = Settings.model_fields[name]
    options: dict[str, Any] = {"help": str(field.description or "").replace("%", "%%")}

    if field.annotation is bool:
        options["action"] = argparse.BooleanOptionalAction if field.default else "store_true"
    else:
        options["metavar"] = "X"
        if field.default is not None:
            options["help"] += f" Default: {' '.join(map(str, ensure_list(field.default)))}"

    if isinstance(field.default, tuple):
        options["nargs"] = "+"
    elif name in ("weights", "env_kwargs"):  # collections, to which a repeated flag adds
        options |= {"nargs": "+", "action": "extend"}

    group.add_argument(format_flag(name), **options)


def parse_arguments(argv: Sequence[str] | None) -> dict[str, Any]:
    """The flags that were given, as text. Settings converts and validates them."""
    parser = argparse.ArgumentParser(
        usage="%(prog)s [--eval | --plot DIRECTORY ...] [flags]",
        description="Teach a small neural network to land Gym's Lunar Lander with REINFORCE.",
        argument_default=argparse.SUPPRESS,
    )

    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--eval", action="store_true", help="Evaluate saved weights; do not train.")
    mode.add_argument(
        "--plot", nargs="+", action="extend", type=Path, metavar="DIRECTORY", help="Compare runs."
    )
    parser.add_argument("--json", action="store_true", help="Report as JSON, one object a line.")

    evaluation_group = parser.add_argument_group("only for --eval")
    training_group = parser.add_argument_group(
        "only for training", "The defaults are those of REINFORCE on the lander."
    )

    # The hyperparameters, which are many and seldom needed, come last in the help.
    names = sorted(
        Settings.model_fields, key=lambda name: name in ProgramHyperparameters.model_fields
    )
    for name in names:
        if name in EVALUATION_SETTINGS:
            add_flag(evaluation_group, name)
        elif name in TRAINING_SETTINGS:
            add_flag(training_group, name)
        else:
            add_flag(parser, name)

    return vars(parser.parse_args(argv))


@contextmanager
def reserve_stdout() -> Iterator[TextIO]:
    """Yields stdout, and sends whatever else this process or its workers print to stderr."""
    with ExitStack() as stack:
        output = sys.stdout
        if output is sys.__stdout__:  # and not a notebook's substitute
            output = stack.enter_context(open(os.dup(1), "w"))
            stack.callback(os.dup2, output.fileno(), 1)
            stack.callback(lambda: sys.stdout.flush())
            stack.callback(atexit.register, redirect_stdout_descriptor)  # C flushes at exit
            redirect_stdout_descriptor()

        stack.enter_context(redirect_stdout(sys.stderr))
        yield output


def redirect_stdout_descriptor() -> None:
    """Point file descriptor 1, which native code and child processes write to, at stderr."""
    sys.stdout.flush()
    os.dup2(2, 1)


def print_report(text: str, output: TextIO) -> None:
    """Print a result at once, with escapes for any character that `output` cannot encode."""
    encoding = output.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), file=output, flush=True)


def import_tensorflow_without_gc() -> None:
    """Keep the garbage collector from scanning TensorFlow, which saves half a second."""
    with ExitStack() as stack:
        if gc.isenabled():
            stack.callback(gc.enable)
        gc.disable()

        import_tensorflow()
        gc.freeze()


def run_train_command(settings: Settings, as_json: bool, output: TextIO) -> bool:
    """Train, and print the report."""
    summary = run_training(resolve_training(settings), import_tensorflow_without_gc)
    report = json.dumps(summary) if as_json else format_training_report(summary)
    print_report(report, output)
    return True


def run_eval_command(settings: Settings, as_json: bool, output: TextIO) -> bool:
    """Print each file's result when it is ready. Returns whether every file was evaluated."""
    config = resolve_evaluation(settings)
    name_width = max(len(escape_control_characters(path)) for path in config.paths)
    if config.is_table and not as_json:
        print_report(format_grading_header(config, name_width), output)

    def print_result(result: Evaluation | RejectedFile) -> None:
        if as_json:
            print_report(json.dumps(result), output)
        elif config.is_table:
            print_report(format_grading_row(format_grading_cells(result), name_width), output)
        elif "error" in result:
            print_message(f"error: {escape_control_characters(result['error'])}")
        else:
            print_report(format_evaluation_report(result), output)

    results = run_evaluation(config, print_result)
    return all("error" not in result for result in results)


def run_plot_command(patterns: list[Path], as_json: bool, output: TextIO) -> bool:
    """Compare runs, and print a row for each group. Returns whether every run could be read."""
    groups, is_complete = compare_runs(patterns)

    if as_json:
        print_report("\n".join(map(json.dumps, groups)), output)
    else:
        print_report(f"{format_comparison_table(groups)}\nWrote {COMPARISON_PATH}", output)
    return is_complete


def run_command(arguments: dict[str, Any]) -> bool:
    """Do what the flags ask. Returns whether all of it could be done."""
    as_json = arguments.pop("json", False)
    is_evaluation = arguments.pop("eval", False)
    patterns = arguments.pop("plot", None)
    settings = Settings(**arguments)

    stdout_context = reserve_stdout() if as_json else nullcontext(sys.stdout)
    with stdout_context as output, preserve_process_state(settings.env):
        if patterns:
            reject_flags(arguments, arguments, "has no meaning with --plot")
            return run_plot_command(patterns, as_json, output)
        if is_evaluation:
            return run_eval_command(settings, as_json, output)
        return run_train_command(settings, as_json, output)


@contextmanager
def interrupt_on_termination() -> Iterator[None]:
    """Make SIGTERM and SIGHUP act like Ctrl-C, unless they are ignored, as under nohup."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    numbers = [each for each in TERMINATION_SIGNALS if signal.getsignal(each) == signal.SIG_DFL]

    def raise_interrupt(number: int, _frame: Any) -> None:
        for each in numbers:  # a closed terminal sends two, and the second must not cut cleanup
            signal.signal(each, signal.SIG_IGN)
        raise KeyboardInterrupt(number)

    with ExitStack() as stack:
        for number in numbers if is_main_thread else []:
            stack.callback(signal.signal, number, signal.signal(number, raise_interrupt))
        yield


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line, and return its exit status."""
    try:
        with interrupt_on_termination():
            return 0 if run_command(parse_arguments(argv)) else 1
    except BrokenPipeError:  # the reader has all that it wants, as with `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # for Python's last flush
        return BROKEN_PIPE_STATUS
    except (Failure, OSError) as error:
        print_message(f"error: {escape_control_characters(error)}")
        return 1
    except KeyboardInterrupt as interrupt:
        print_message("Interrupted.")
        return 128 + int(interrupt.args[0] if interrupt.args else signal.SIGINT)


if __name__ == "__main__":
    sys.exit(main())
