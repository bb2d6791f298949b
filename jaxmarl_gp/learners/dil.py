"""DIL, the model-free baseline of Chen et al. (2013): independent Q-learning with a GP for Q."""

import dataclasses
import math
from typing import Any, ClassVar, NamedTuple

import chex
import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxmarl_gp.action_encoding import decode_action, encode_action, get_action_feature_count
from jaxmarl_gp.buffer import concatenate, make_empty, select_rows
from jaxmarl_gp.gp import Hyperparameters, SquaredExponential, log_marginal_likelihood
from jaxmarl_gp.gp.fitting import compute_masked_mean_std
from jaxmarl_gp.gp.linalg import add_diagonal, compute_inverse_cholesky
from jaxmarl_gp.gp.precision import is_traced
from jaxmarl_gp.gp.sparse import select_cholesky_pivots
from jaxmarl_gp.learners.exploration import sample_pink_noise
from jaxmarl_gp.learners.team import Team
from jaxmarl_gp.models.features import FeatureMap, get_feature_count, infer_feature_map
from jaxmarl_gp.planning.action_grid import build_action_grid
from jaxmarl_gp.protocols import Info, Learner, static, validate_ranges
from jaxmarl_gp.types import Spec, Status, StepContext, Transitions

TUNING_ROWS, TUNING_STEPS = 128, 4  # of the likelihood's ascent after each trial
RELEVANT_RATIO = 4  # an input is fully relevant up to this multiple of the shortest length scale
DIAGONAL_JITTER = 1e-6


class QFunction(NamedTuple):
    """The mean of a sparse GP over state features (f,) and action features (a,)."""

    feature_map: FeatureMap
    inducing: Array  # (m, f + a)
    lengthscales: Array  # (f + a,)
    weights: Array  # (m,)
    prior_mean: Array  # ()

    def compute_factors(self, obs: Array, actions: Array) -> tuple[Array, Array]:
        """The kernel's factors: (n, m) for observations (n, d), and (k, m) for actions (k, a)."""
        features = _compute_features(self.feature_map, obs)
        f = features.shape[1]
        chex.assert_shape(self.inducing, (None, f + actions.shape[1]))
        return (
            _compute_kernel(features, self.inducing[:, :f], self.lengthscales[:f]),
            _compute_kernel(actions, self.inducing[:, f:], self.lengthscales[f:]),
        )

    def compute_values(self, state_factor: Array, action_factor: Array) -> Array:
        """Q (n, k) from `compute_factors`."""
        return self.prior_mean + state_factor @ (action_factor * self.weights).T


class DILState(NamedTuple):
    replay: Transitions  # (buffer,) the newest trial first
    next_values: Array  # (buffer,) the last estimate of each row's V(s'), or NaN before the first
    hyperparameters: Hyperparameters  # logarithms, for standardized inputs and rewards
    optimizer: optax.OptState
    q: QFunction


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class DIL(Learner):
    """Q-learning that treats its companions as part of the environment, and builds no model.

    After each trial it replays its newest transitions, and regresses Q on r + γ max Q(s', ·). It
    finds the relevant dimensions from the marginal likelihood of the rewards. The cost of a trial
    does not grow with the trials before it.

    Attributes:
        centres: The number of the GP's inducing points.
        buffer: The number of newest transitions that are replayed.
        actions: The size of the action set, as in `CPT`.
        replays: Q-learning sweeps over the buffer after each trial.
        discount: γ. None gives a horizon of 0.3 trials, within γ = 0.87 to 0.995.
        smoothness: The length scale of a relevant input, in standard deviations.
        action_scale: The length scale of an action feature, which ranges from −1 to 1.
        sparsity: The strength of the ARD penalty on inverse length scales.
        tuning_rate: Adam's step size on the hyperparameters.
        ridge: The GP's noise variance, as a fraction of its signal variance.
        optimism: Q's prior mean, as a fraction of the range from min_reward / (1 − discount) to
            max_reward / (1 − discount).
        epsilon: The probability of a uniformly random action.
        jitter: The standard deviation of the noise on the other actions, in half ranges.
    """

    keeps_history: ClassVar[bool] = False

    centres: int = static(256)
    buffer: int = static(2048)
    actions: int = static(9)
    replays: int = 8
    discount: float | None = None
    smoothness: float = 0.42
    action_scale: float = 1.0
    sparsity: float = 3.0
    tuning_rate: float = 0.1
    ridge: float = 0.07
    optimism: float = 0.08
    epsilon: float = 0.1
    jitter: float = 0.2

    def specialize(self, spec: Spec) -> Learner:
        """On a team task every agent has its own Q, and all learn at once."""
        if len(spec.seats) > 1:
            return Team(member=self, turns=False).specialize(spec)
        validate_ranges(self, centres=(1, 4096), actions=(3, 256))
        validate_ranges(self, buffer=(1, 2**26 // self.centres))
        if not is_traced(self):
            ranges = dict.fromkeys(("tuning_rate", "optimism", "epsilon", "jitter"), (0.0, 1.0))
            ranges |= dict.fromkeys(("smoothness", "action_scale"), (1e-3, 1e3))
            validate_ranges(self, **ranges, replays=(1, math.inf), discount=(0, 0.9999))
            validate_ranges(self, sparsity=(0, 1e3), ridge=(DIAGONAL_JITTER, 1e3))
        return self

    def estimate_memory(self, spec: Spec, row_count: int) -> int:
        return 8 * self.centres * (6 * self.buffer + 12 * self.centres)

    def init(self, spec: Spec, key: Array) -> DILState:
        replay = jax.tree.map(jnp.asarray, make_empty(spec, self.buffer))
        ones = jnp.ones(get_feature_count(spec) + get_action_feature_count(spec))
        logs = Hyperparameters(ones, jnp.array(0.0), jnp.array(-2.0))
        feature_map = infer_feature_map(spec, replay.obs, replay.valid)
        zeros = jnp.zeros(self.centres)
        q = QFunction(feature_map, jnp.outer(zeros, ones), ones, zeros, jnp.zeros(()))
        return DILState(replay, replay.reward, logs, optax.adam(self.tuning_rate).init(logs), q)

    def update(
        self, spec: Spec, state: DILState, data: Transitions, key: Array
    ) -> tuple[DILState, Info]:
        joined = concatenate(dataclasses.replace(data, companion_action=None), state.replay)
        newest = jnp.argsort(~joined.valid)[: self.buffer]
        replay = select_rows(joined, newest)
        next_values = jnp.append(jnp.full(len(data.valid), jnp.nan), state.next_values)[newest]
        # Padding repeats the first row, so that it is finite and within the range of the data.
        rows = select_rows(replay, jnp.arange(self.buffer) * replay.valid)
        rows = dataclasses.replace(rows, valid=replay.valid)
        feature_map = infer_feature_map(spec, rows.obs, rows.valid)
        x = jnp.hstack([_compute_features(feature_map, rows.obs), encode_action(spec, rows.action)])
        tuning_key, inducing_key = jax.random.split(key)
        logs, optimizer = self._tune_hyperparameters(state, x, rows, tuning_key)
        lengthscales = self._compute_lengthscales(spec, x, rows.valid, logs)
        q = state.q._replace(feature_map=feature_map, lengthscales=lengthscales)
        q, next_values = self._fit_q(spec, q, x, rows, next_values, inducing_key)
        status = jnp.where(jnp.isfinite(q.weights).all(), Status.OK, Status.FIT_FAILED)
        return DILState(replay, next_values, logs, optimizer, q), {"status": status}

    def act(
        self,
        spec: Spec,
        state: DILState,
        carry: Any,
        context: StepContext,
        key: Array,
        *,
        explore: Any,
    ) -> tuple[Array, Any]:
        grid, has_data = build_action_grid(spec, self.actions), state.replay.valid[0]
        factors = state.q.compute_factors(context.obs[None], grid.features)
        best = grid.maximize(state.q.compute_values(*factors)[0])[0]
        noise_key, key = jax.random.split(key)
        epsilon_key, action_key = jax.random.split(jax.random.fold_in(key, context.step))
        noise = sample_pink_noise(noise_key, context.step, spec.trial_steps, len(best))
        features = jnp.where(
            explore, jnp.where(has_data, best + self.jitter * noise, 2 * noise), best
        )
        action = decode_action(spec, features if spec.discrete else jnp.clip(features, -1, 1))
        is_random = explore & has_data & (jax.random.uniform(epsilon_key) < self.epsilon)
        return jnp.where(is_random, spec.sample_action(action_key), action), carry

    def _tune_hyperparameters(
        self, state: DILState, x: Array, rows: Transitions, key: Array
    ) -> tuple:
        """A few steps up eq. 7 for the rewards, from the previous trial's hyperparameters.

        Q's own targets would confirm any spurious input that Q has come to depend on.
        """
        x, y = _standardize(x, rows.valid), _standardize(rows.reward, rows.valid)
        # Unusual rewards are the most informative, so they are the likeliest to be sampled.
        scores = jnp.log(jnp.abs(y) + 1e-300) + jax.random.gumbel(key, y.shape)
        sample = jnp.argsort(jnp.where(rows.valid, -scores, jnp.inf))[:TUNING_ROWS]
        mask, adam = rows.valid[sample], optax.adam(self.tuning_rate)
        x, y = x[sample], _standardize(y[sample], mask)

        def compute_loss(logs: Hyperparameters) -> Array:
            hyperparameters = jax.tree.map(jnp.exp, logs)
            ard_penalty = self.sparsity * jnp.sum(1 / hyperparameters.lengthscales)
            return ard_penalty - log_marginal_likelihood(hyperparameters, x, y, mask)

        def apply_adam_step(_: int, carry: tuple) -> tuple:
            logs, optimizer = carry
            change, optimizer = adam.update(jax.grad(compute_loss)(logs), optimizer)
            return jax.tree.map(lambda a, b: jnp.clip(a + b, -5.0, 4.0), logs, change), optimizer

        start = state.hyperparameters, state.optimizer
        return jax.lax.fori_loop(0, TUNING_STEPS, apply_adam_step, start)

    def _compute_lengthscales(
        self, spec: Spec, x: Array, valid: Array, logs: Hyperparameters
    ) -> Array:
        """Q's (f + a,): equal for inputs that the reward depends on, and long for the others."""
        f = get_feature_count(spec)
        std, scales = compute_masked_mean_std(x, valid)[1][:f], jnp.exp(logs.lengthscales[:f])
        factor = jnp.maximum(1, scales / (RELEVANT_RATIO * scales.min())) ** 2
        state_scales = self.smoothness * jnp.where(std > 0, std, 1.0) * factor
        return jnp.append(state_scales, jnp.full(x.shape[1] - f, self.action_scale))

    def _fit_q(
        self, spec: Spec, q: QFunction, x: Array, rows: Transitions, next_values: Array, key: Array
    ) -> tuple[QFunction, Array]:
        """Regress Q on r + γ max Q(s', ·), `replays` times. Returns Q and the new `next_values`."""
        chex.assert_equal_shape_prefix([x, rows.reward, next_values], 1)
        discount = get_default_discount(spec) if self.discount is None else self.discount
        rewards = jnp.append(rows.reward, 0.0) if spec.terminates else rows.reward
        low, high = rewards.min() / (1 - discount), rewards.max() / (1 - discount)

        sample = jnp.argsort(jax.random.uniform(key, (len(x),)) - rows.valid)[: 2 * self.centres]
        covariance = _compute_kernel(x[sample], x[sample], q.lengthscales)
        pivots, residual_variance = select_cholesky_pivots(
            lambda i: covariance[i], 1.0 * rows.valid[sample], self.centres
        )
        used = residual_variance > DIAGONAL_JITTER
        q = q._replace(inducing=x[sample[pivots]], prior_mean=low + self.optimism * (high - low))

        basis = _compute_kernel(q.inducing, x, q.lengthscales) * used[:, None] * rows.valid
        penalty = add_diagonal(covariance[pivots][:, pivots], jnp.array(DIAGONAL_JITTER), used)
        root = compute_inverse_cholesky(basis @ basis.T + self.ridge * penalty)
        factors = q.compute_factors(rows.next_obs, build_action_grid(spec, self.actions).features)

        def run_sweep(_: int, carry: tuple[QFunction, Array]) -> tuple[QFunction, Array]:
            targets = rows.reward + discount * ~rows.terminated * jnp.clip(carry[1], low, high)
            new = q._replace(weights=root @ (basis @ (targets - q.prior_mean) @ root))
            return new, new.compute_values(*factors).max(1)

        start = q, jnp.where(jnp.isnan(next_values), q.prior_mean, next_values)
        return jax.lax.fori_loop(0, self.replays, run_sweep, start)


def get_default_discount(spec: Spec) -> float:
    """A horizon of 0.3 trials. With a longer one, the errors of the value GP accumulate."""
    return min(max(1 - 3.25 / spec.trial_steps, 0.87), 0.995)


def _compute_features(feature_map: FeatureMap, obs: Array) -> Array:
    return feature_map.to_features(feature_map.to_state(obs))


def _standardize(values: Array, mask: Array) -> Array:
    mean, std = compute_masked_mean_std(values, mask)
    return (values - mean) / jnp.where(std > 0, std, 1.0)


def _compute_kernel(x: Array, z: Array, lengthscales: Array) -> Array:
    return SquaredExponential(lengthscales, jnp.array(1.0))(x, z)
