"""The linear baseline: least squares for the dynamics and the reward, then LQR."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmarl_gp.learners.lqr_design import (
    make_action_penalty,
    make_tracking_cost,
    project_action,
    simulate_cost,
    solve_riccati,
)
from jaxmarl_gp.models.least_squares import (
    AffineDynamics,
    RegressorLayout,
    Standardization,
    fit_convex_quadratic,
    fit_dynamics,
)
from jaxmarl_gp.models.linear_model import LinearModel
from jaxmarl_gp.objective import RewardFunction, TrackingReward, validate_reward
from jaxmarl_gp.protocols import Info, Learner, static, validate_ranges
from jaxmarl_gp.types import Spec, Status, StepContext, Transitions, validate_integer, wrap_angle

ACTION_WEIGHTS = (0.0, *np.logspace(-4, 1, 16))  # the candidates, relative to the cost's Hessian
SIMULATION_COUNT = 16
MAX_DEFAULT_LAGS = 3
# Lags also absorb some nonlinearity, and such models control badly. Hidden state gains far more.
MIN_LAG_IMPROVEMENT = 20
MAX_QUADRATIC_INPUTS = 64  # a quadratic in these has 2,145 weights


class LQRState(NamedTuple):
    standardization: Standardization
    markov: AffineDynamics
    lagged: AffineDynamics
    lags: Array  # () int
    row_count: Array  # () int
    gain: Array  # (action_dim, history size): the standardized action is gain · history


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class LQR(Learner):
    """Certainty-equivalent LQR with a steady-state target. It ignores state limits.

    Trials are uniformly random until there are two rows for each weight of a row of the dynamics.
    Actions are clipped, and rounded if discrete. If the reward is constant, it regulates the
    system to the mean observation.

    Attributes:
        reward: A known reward. A `TrackingReward` is used exactly; a quadratic is fitted to any
            other, and by default to the observed rewards.
        action_noise: The standard deviation of later exploration, as a fraction
            of half the action range.
        action_weight: An additional cost on the action's squared distance from its steady-state
            value, relative to the trace of the cost's Hessian in standardized units. By default
            the weight with the lowest cost in simulations of the clipped controller on the model.
        lags: The number of past observations and actions in the model. By default the number up
            to 3 with the least free-run error, or 0 unless that error is 20 times lower.
    """

    reward: RewardFunction | None = static(None)
    action_noise: float = 0.1
    action_weight: float | None = None
    lags: int | None = static(None)

    def specialize(self, spec: Spec) -> "LQR":
        if self.lags is not None:
            validate_integer("lags", self.lags, minimum=0)
            validate_ranges(self, lags=(0, 20))
        if not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(self)):
            validate_ranges(self, action_noise=(0, math.inf), action_weight=(0, math.inf))
        if self.reward is not None:
            validate_reward(spec, self.reward)
        if (size := spec.state_dim + spec.action_dim) > MAX_QUADRATIC_INPUTS:
            raise ValueError(
                f"LQR requires state_dim + action_dim <= {MAX_QUADRATIC_INPUTS}, got {size}"
            )
        return self

    def init(self, spec: Spec, key: Array) -> LQRState:
        layout, zeros = self._get_layout(spec), jnp.zeros(spec.state_dim)
        dynamics = AffineDynamics(jnp.zeros((spec.state_dim, len(layout.identity))), zeros)
        gain, zero = jnp.zeros((spec.action_dim, layout.constant + 1)), jnp.zeros((), int)
        return LQRState(Standardization(zeros, zeros + 1), dynamics, dynamics, zero, zero, gain)

    def update(
        self, spec: Spec, state: LQRState, data: Transitions, key: Array
    ) -> tuple[LQRState, Info]:
        layout, standardization = self._get_layout(spec), Standardization.from_data(data)
        rows = jnp.arange(len(data.valid))
        is_first = jnp.diff(data.trial, prepend=-1) != 0
        steps = jnp.where(data.valid, rows - jax.lax.cummax(rows * is_first), -1)
        obs, dimensions = standardization.standardize_obs(data.obs), np.arange(spec.state_dim)
        regressors = layout.make_regressors(obs, layout.standardize_action(data.action), steps)
        changes, is_exogenous = data.next_obs - data.obs, np.isin(dimensions, spec.exogenous)
        deltas = jnp.where(np.isin(dimensions, spec.angles), wrap_angle(changes), changes)
        deltas = jnp.where(is_exogenous, 0, deltas / standardization.std)

        setpoints = self.reward.setpoints if isinstance(self.reward, TrackingReward) else ()
        fits, errors = fit_dynamics(layout, regressors, deltas, steps, setpoints)
        errors = (errors + 1e-9).at[0].divide(MIN_LAG_IMPROVEMENT)  # exact fits tie
        lags = errors.argmin() if self.lags is None else jnp.array(self.lags)
        markov, lagged = (jax.tree.map(lambda leaf, i=i: leaf[i], fits) for i in (0, lags))
        transition = layout.make_transition_matrix(lagged.weights)
        if isinstance(self.reward, TrackingReward):
            cost = make_tracking_cost(self.reward, layout, standardization, transition)
        else:
            cost = self._fit_cost(layout, data, regressors, deltas, transition)

        # Transients start with an episode, or with a change of a set-point.
        is_transient = is_first | jnp.roll((changes != 0).any(1, where=is_exogenous), 1)
        starts = jnp.argsort(~(is_transient & data.valid))
        starts = starts[jnp.arange(SIMULATION_COUNT) % (is_transient & data.valid).sum()]
        histories = regressors[starts, : layout.constant + 1]
        weights = jnp.array(ACTION_WEIGHTS if self.action_weight is None else [self.action_weight])
        scale = jnp.trace(cost) - cost[layout.constant, layout.constant]
        penalty = scale * make_action_penalty(layout, lagged.weights, cost / scale)

        def design_controller(weight: Array) -> tuple[Array, Array]:
            gain = solve_riccati(transition, cost + (weight + 1e-12) * penalty)
            return gain, simulate_cost(layout, lagged, cost, gain, histories, key)

        gains, costs = jax.lax.map(design_controller, weights)
        best = jnp.where(jnp.isnan(costs), jnp.inf, costs).argmin()
        status = jnp.where(jnp.isfinite(gains[best]).all(), Status.OK, Status.PLAN_FAILED)
        info = {"lags": lags, "action_weight": weights[best], "status": status}
        counts = lags.astype(int), data.valid.sum(dtype=int)
        return LQRState(standardization, markov, lagged, *counts, gains[best]), info

    def init_carry(self, spec: Spec, state: LQRState) -> tuple[Array, Array]:
        """The past observations and previous actions, newest first."""
        layout = self._get_layout(spec)
        return jnp.zeros(layout.obs.shape), jnp.zeros(layout.previous_actions.shape)

    def act(
        self,
        spec: Spec,
        state: LQRState,
        carry: Any,
        context: StepContext,
        key: Array,
        *,
        explore: Any,
    ) -> tuple[Array, Any]:
        layout = self._get_layout(spec)
        obs, actions = (
            jnp.where(context.step == 0, newest, jnp.vstack([newest, past[:-1]]))
            for newest, past in zip((context.obs, context.previous_action), carry, strict=True)
        )
        parts = state.standardization.standardize_obs(obs), layout.standardize_action(actions), 1
        history = jnp.hstack([jnp.ravel(jnp.asarray(part)) for part in parts])
        (center, radius), key = layout.action_scaling, jax.random.fold_in(key, context.step)
        noise = explore * self.action_noise * radius * jax.random.normal(key, radius.shape)
        if context.baseline_action is None:
            initial_action = jnp.where(explore, spec.sample_action(key), spec.neutral_action)
        else:
            initial_action = context.baseline_action + noise
        # Noise is added after clipping, so that a saturated controller still excites the system.
        action = center + radius * jnp.clip(state.gain @ history, -1, 1) + noise
        min_row_count = jnp.where(explore, 2 * (spec.state_dim + spec.action_dim + 1), 1)
        action = jnp.where(state.row_count < min_row_count, initial_action, action)
        return project_action(spec, action, context.previous_action), (obs, actions)

    def get_model(self, spec: Spec, state: LQRState, agent: int | None = None) -> LinearModel:
        arrays = jax.tree.map(np.asarray, (state.standardization, state.markov, state.lagged))
        return LinearModel(self._get_layout(spec), *arrays)

    def requires_history(self, spec: Spec, state: LQRState) -> bool:
        return bool(state.lags > 0 or getattr(self.reward, "action_change_weight", 0))

    def estimate_memory(self, spec: Spec, row_count: int) -> int:
        weight_count = (spec.state_dim + spec.action_dim + 2) ** 2 // 2
        return 8 * 4 * weight_count * (row_count + weight_count)

    def _get_layout(self, spec: Spec) -> RegressorLayout:
        # The depth is at least 1, since a cost may depend on the previous action.
        return RegressorLayout(spec, MAX_DEFAULT_LAGS if self.lags is None else max(self.lags, 1))

    def _fit_cost(
        self,
        layout: RegressorLayout,
        data: Transitions,
        regressors: Array,
        deltas: Array,
        transition: Array,
    ) -> Array:
        """A quadratic in the action and the current or the next observation, whichever fits."""
        rewards, size = data.reward, layout.spec.state_dim
        if self.reward is not None:
            rewards = jax.vmap(self.reward)(data.obs, data.action, data.next_obs).reshape(-1)
        # A terminal reward is usually a bonus or a penalty, which no quadratic describes.
        mask = data.valid & ~data.terminated
        mask = jnp.where(mask.any(), mask, data.valid)
        obs, action = regressors[:, :size], regressors[:, layout.action]
        inputs = jnp.stack([jnp.hstack([obs, action]), jnp.hstack([obs + deltas, action])])
        matrices, residuals = jax.lax.map(lambda x: fit_convex_quadratic(x, -rewards, mask), inputs)
        uses_next_obs = residuals.argmin()
        obs_map = jnp.where(uses_next_obs, transition[:size], layout.identity[:size])
        input_map = jnp.vstack([obs_map, layout.identity[[*layout.action, layout.constant]]])
        return input_map.T @ matrices[uses_next_obs] @ input_map
