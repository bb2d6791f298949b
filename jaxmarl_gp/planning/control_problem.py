"""The optimal control problem of a model and an objective, as iLQR solves it."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxmarl_gp.model_protocols import FittedModel, Query
from jaxmarl_gp.objective import Objective
from jaxmarl_gp.planning.ilqr import OptimalControlProblem, Trajectory
from jaxmarl_gp.planning.sequence_search import requires_search
from jaxmarl_gp.planning.task_statistics import TaskStatistics
from jaxmarl_gp.planning.value_iteration import ValueFunction

LIMIT_PENALTY = 300.0  # reward ranges per squared violation, in units of the state's scale
RELAXED_POWER, RELAXED_MOTION_WEIGHT = 0.1, 0.2
# A step is mispredicted at this rate per unit of its standard deviation, in the state's scales.
# Feedback corrects deviations below the tolerance.
FAILURE_RATE, DEVIATION_TOLERANCE = 2.0, 0.2
# The fraction of the gap between the visited states and a limit that a plan may enter.
GREEDY_REACH, EXPLORING_REACH = 0.9, 0.5


class Stage(NamedTuple):
    progress: Array  # () rises to 1 over the first half of the horizon
    margin: Array | None  # (n,) by which state limits are tightened


@dataclasses.dataclass(frozen=True)
class ControlTask:
    """Maps between the planner's coordinates and those of iLQR.

    The iLQR state is the planning state, followed by the previous action if a rate limit or a
    cost depends on it. Controls are action features. For iLQR, a discrete action is relaxed to the
    affine hull of its one-hot features, with controls in [−1, 1].
    """

    model: FittedModel
    objective: Objective
    statistics: TaskStatistics
    values: ValueFunction
    has_values: Array  # () bool: whether `values` covers every relevant dimension
    horizon: int
    query: Query
    relaxed: Array | bool = False  # whether to guide a search from afar; see `_shape_reward`
    is_guess: bool = False  # whether it only ranks or produces initial guesses
    steady_control: Array | float = 0.0  # (m,) the control at which the plan settles

    @property
    def tracks_action(self) -> bool:
        return bool(self.model.spec.max_action_change or self.objective.action_change_weight)

    @property
    def action_repeat(self) -> Array | int:
        """Steps for which a control is held: at most enough for the horizon to span a trial."""
        spec = self.model.spec
        limit = spec.trial_steps // self.horizon
        if limit <= 1 or self.tracks_action or spec.has_state_limits:
            return 1
        return jnp.minimum(self.statistics.action_repeat, limit)

    def augment(self, state: Array, previous_action: Array) -> Array:
        """The iLQR state (..., n)."""
        return jnp.concatenate([state, previous_action], -1) if self.tracks_action else state

    def to_features(self, control: Array) -> Array:
        if not self._is_relaxed_discrete:
            return control
        return 1 / control.shape[-1] + (control - control.mean(-1, keepdims=True)) / 2

    def to_control(self, features: Array) -> Array:
        return 2 * features - 1 if self._is_relaxed_discrete else features

    @property
    def _is_relaxed_discrete(self) -> bool:
        return self.model.spec.discrete and not requires_search(self.model.spec)

    def build_problem(self, nominal: Trajectory | None = None) -> OptimalControlProblem:
        """State limits are tightened by the uncertainty along `nominal`, if it is given."""
        scale = self.statistics.scale
        problem = OptimalControlProblem(
            step=self._step,
            stage_reward=self._compute_stage_reward,
            assess_risk=self._assess_risk,
            terminal_value=self._compute_terminal_value,
            subtract=self._subtract,
            get_bounds=self._get_bounds,
            state_scale=self.augment(scale, jnp.ones_like(self.query.previous_action)),
        )
        margins = None
        if nominal is not None and self.model.spec.has_state_limits:
            margins = self._compute_limit_margins(nominal)
        progress = jnp.minimum(2 * jnp.arange(1, self.horizon + 1) / self.horizon, 1.0)
        return problem._replace(stage_parameters=Stage(progress, margins))

    def compute_violation(self, state: Array, margin: Array | None) -> Array:
        """The squared distance () of an iLQR state beyond the tightened limits, without units."""
        spec, statistics, d = self.model.spec, self.statistics, self.model.spec.state_dim
        obs = self.model.decode(self._split(state))
        reach = jnp.where(self.query.explore, EXPLORING_REACH, GREEDY_REACH)
        total = jnp.zeros(())
        for sign, limit, visited in zip(
            (-1, 1), spec.state_limits, (statistics.low, statistics.high), strict=True
        ):
            dims = np.flatnonzero(np.isfinite(limit))
            gap = jnp.maximum(sign * (limit[dims] - visited[dims]), 0.0)
            excess = sign * (obs[dims] - limit[dims]) + (1 - reach) * gap
            excess += 0.0 if margin is None else margin[:d][dims]
            total += jnp.sum((jnp.maximum(excess, 0.0) / statistics.scale[dims]) ** 2)
        return total

    def find_resting_node(self, trajectory: Trajectory) -> Array:
        """The index () of the step that is nearest to an equilibrium with a high reward."""
        states, statistics = self._split(trajectory.states), self.statistics
        steps = states[:-1], self.to_features(trajectory.controls), states[1:]
        rewards = jax.vmap(functools.partial(self.objective.compute_reward, self.model))(*steps)
        speeds = jax.vmap(self._compute_speed)(states[1:] - states[:-1])
        return jnp.argmax(rewards / statistics.reward_span - speeds)

    def _compute_speed(self, motion: Array) -> Array:
        return jnp.sum((self.statistics.relevance > 0) * (motion / self.statistics.scale) ** 2)

    def _split(self, state: Array) -> Array:
        return state[..., : len(self.statistics.scale)]

    def _subtract(self, state: Array, reference: Array) -> Array:
        difference = self.model.subtract(self._split(state), self._split(reference))
        return self.augment(difference, (state - reference)[..., difference.shape[-1] :])

    def _step(self, state: Array, control: Array) -> Array:
        action = self.to_features(control)

        def step_once(_: int, state: Array) -> Array:
            return self.model.predict_mean(state, action) + self.query.disturbance

        repeat, state = self.action_repeat, self._split(state)
        state = (
            step_once(0, state)
            if isinstance(repeat, int)
            else lax.fori_loop(0, repeat, step_once, state)
        )
        return self.augment(state, control)

    def _get_bounds(self, state: Array) -> tuple[Array, Array]:
        spec, low, high = self.model.spec, self.query.action_low, self.query.action_high
        if not spec.max_action_change:
            return low, high
        width = np.maximum(np.subtract(spec.action_high, spec.action_low), 1e-300)
        change, previous = 2 * np.array(spec.max_action_change) / width, state[-len(low) :]
        reachable = previous - change, previous + change
        return jnp.clip(low, *reachable), jnp.clip(high, *reachable)

    def _compute_stage_reward(
        self, state: Array, control: Array, next_state: Array, stage: Stage
    ) -> tuple[Array, Array]:
        model, objective, statistics = self.model, self.objective, self.statistics
        spec = model.spec
        action, reached = self.to_features(control), self._split(next_state)
        reward = objective.compute_reward(model, self._split(state), action, reached)
        reward = self._shape_reward(reward, reached - self._split(state), stage.progress)
        reward -= statistics.reward_span * model.compute_intrusion(reached)
        if not spec.discrete:
            weight = objective.action_damping * statistics.is_saturating * statistics.reward_span
            reward -= weight * jnp.sum((control - self.steady_control) ** 2)
        if objective.action_change_weight:
            change = (
                (control - state[-len(control) :])
                * np.subtract(spec.action_high, spec.action_low)
                / 2
            )
            reward -= objective.action_change_weight * jnp.sum(change**2)
        if spec.has_state_limits:
            violation = self.compute_violation(next_state, stage.margin)
            reward -= LIMIT_PENALTY * statistics.reward_span * violation
        probability, terminal_reward = model.predict_termination(reached)
        terminal_reward -= self._baseline * self.horizon * self.action_repeat
        discount = 1.0 if objective.discount is None else objective.discount**self.action_repeat
        return self.action_repeat * reward + probability * terminal_reward, discount * (
            1 - probability
        )

    def _shape_reward(self, reward: Array, motion: Array, progress: Array) -> Array:
        """For a saturating reward, its rise above the floor, with its logarithm's curvature.

        A bell is convex in its tails, where Newton steps stall, while its logarithm is concave.
        The `relaxed` reward only produces initial guesses: it widens the bell, and favors coming to
        rest there late over passing through early.
        """
        statistics, power = self.statistics, jnp.where(self.relaxed, RELAXED_POWER, 1.0)

        def compute_logarithm(reward: Array) -> Array:
            rise = (reward - statistics.reward_min) / statistics.reward_span
            return jnp.log(jnp.maximum(rise, 0.0) + 1e-9)

        constant = lax.stop_gradient(logarithm := compute_logarithm(reward))
        height = jnp.exp(power * constant) * (1 + power * (logarithm - constant))
        if self.relaxed is not False:
            rest = statistics.starts[0], self.query.previous_action, statistics.starts[0]
            at_rest = compute_logarithm(self.objective.compute_reward(self.model, *rest))
            gain = (
                height
                - jnp.exp(power * at_rest)
                - RELAXED_MOTION_WEIGHT * self._compute_speed(motion)
            )
            height = jnp.where(self.relaxed, progress**3 * gain, height)
        return jnp.where(statistics.is_saturating, statistics.reward_span * height, reward)

    def _assess_risk(self, state: Array, control: Array) -> tuple[Array, Array]:
        """A saturating reward is earned only if every step before it goes as predicted."""
        statistics, caution = self.statistics, self.objective.caution
        step = self._split(state), self.to_features(control)
        penalty, confidence = jnp.zeros(()), jnp.ones(())

        def compute_confidence() -> Array:
            deviation = statistics.compute_deviation(self.model.predict(*step).epistemic_variance)
            rate = FAILURE_RATE * jnp.where(self.relaxed, 0.5, 1.0) * self.action_repeat
            return jnp.exp(-rate * deviation**2 / (deviation + DEVIATION_TOLERANCE))

        if self.is_guess:
            confidence = lax.cond(statistics.is_saturating, compute_confidence, lambda: confidence)
        if caution is not None:
            mean, variance, _ = self.model.predict(*step)
            reward = self.objective.compute_reward(self.model, *step, mean)
            penalty = statistics.compute_caution_penalty(caution, variance, reward)
        return self.action_repeat * penalty, confidence

    @property
    def _baseline(self) -> Array:
        """The reward from which a saturating one is measured, so that a failed plan earns zero."""
        return self.statistics.is_saturating * self.statistics.reward_min

    def _compute_terminal_value(self, state: Array) -> Array:
        """GR_v if there is one, and otherwise one more horizon of average reward."""
        points = self.values.subspace.project(state)[None]
        value = self.values.evaluate(points)[jnp.asarray(self.query.explore, int), 0]
        value -= self._baseline / (1 - self.objective.get_discount(self.model.spec))
        average = jnp.where(self.statistics.is_saturating, 0.0, self.statistics.reward_mean)
        return jnp.where(self.has_values, value, average * self.horizon * self.action_repeat)

    def _compute_limit_margins(self, nominal: Trajectory) -> Array:
        """The chance constraints' margins (h, n), from the closed loop's linearized covariance."""
        states, actions = nominal.states[:-1], self.to_features(nominal.controls)
        prediction = jax.vmap(self.model.predict)(self._split(states), actions)
        added = self.augment(prediction.epistemic_variance + prediction.noise_variance, 0 * actions)
        by_state, by_control = jax.vmap(jax.jacfwd(self._step, (0, 1)))(states, nominal.controls)

        def propagate(covariance: Array, stage: tuple[Array, Array]) -> tuple[Array, Array]:
            covariance = stage[0] @ covariance @ stage[0].T + jnp.diag(stage[1])
            return covariance, jnp.diag(covariance)

        stages = by_state + by_control @ nominal.gains, added
        variances = lax.scan(propagate, jnp.zeros((added.shape[1],) * 2), stages)[1]
        # Replanning corrects deviations that these gains do not, so later steps add no margin.
        variances = jnp.minimum(variances, variances[:5].max(0) + added)
        return self.objective.limit_margin * jnp.sqrt(variances)
