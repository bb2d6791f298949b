"""The default planner: optimize some steps on the model, and end in the learned value."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmarl_gp.action_encoding import encode_action, get_action_feature_count
from jaxmarl_gp.control_flow import compute_if, jit_stage, make_zeros
from jaxmarl_gp.gp.precision import is_traced
from jaxmarl_gp.model_protocols import Experience, FittedModel, Planner, Query
from jaxmarl_gp.objective import Objective
from jaxmarl_gp.planning import mpc
from jaxmarl_gp.planning.action_grid import build_bounded_action_grid
from jaxmarl_gp.planning.control_problem import ControlTask
from jaxmarl_gp.planning.ilqr import Trajectory
from jaxmarl_gp.planning.initial_guesses import make_open_loop_guesses
from jaxmarl_gp.planning.sequence_search import requires_search
from jaxmarl_gp.planning.subspace import build_subspace
from jaxmarl_gp.planning.task_statistics import SAMPLE_ROWS, TaskStatistics, compute_task_statistics
from jaxmarl_gp.planning.trajectory_library import LIBRARY_SIZE, optimize_library
from jaxmarl_gp.planning.value_iteration import (
    GREEDY,
    MAX_DENSE_DIMS,
    MAX_VALUE_DIMS,
    Backups,
    ValueFunction,
    make_empty_values,
)
from jaxmarl_gp.protocols import Info, static
from jaxmarl_gp.types import Spec, Status

PLANNER_NAMES = ("backup", "ilqr", "policy-gp", "search")
PAIR_COUNT, MIN_SAMPLES, MAX_SAMPLES = 3328, 256, 1024  # of sample-action pairs, by default
SCEPTICAL_STRICTNESS = 4.0
MIN_ROWS_PER_DIM = 10


class Plan(NamedTuple):
    statistics: TaskStatistics
    values: ValueFunction
    has_values: Array  # () bool: whether `values` covers every relevant dimension
    uses_mpc: Array  # () bool: whether the lookahead is longer than one step
    # Stacked. None outside of tracing until `uses_mpc`, so that iLQR is compiled only if needed.
    library: Trajectory | None

    @property
    def needs_library(self) -> Array:
        """Whether iLQR has local optima that acting alone would not escape."""
        return self.uses_mpc & (self.has_values | self.statistics.is_sparse)

    @property
    def misses_reward(self) -> Array | bool:
        """Whether no trajectory of the library earns half of one step's best saturating reward."""
        if self.library is None:
            return False
        is_poor = self.library.total_reward.max() < self.statistics.reward_span / 2
        return self.statistics.is_saturating & self.library.states.any() & is_poor


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class LookaheadPlanner(Planner):
    """Maximize the rewards of `horizon` steps, plus GR_v at the last state.

    One step is the Bellman backup of eq. 4, which suffices where sample states are dense, and is
    used there if the reward is sparse. More steps are optimized by iLQR or, with many discrete
    actions, by local search. `CPT` documents the settings.
    """

    alpha: float = 4.0
    margin: float = 0.15
    smoothness: float = 0.9
    relevance: bool = static(True)
    sceptical: bool = static(False)
    imagine: bool = static(True)
    samples: int | None = static(None)
    actions: int = static(13)
    rounds: int = static(2)
    sweeps: int = static(60)
    horizon: int = static(25)

    def init(self, model: FittedModel, objective: Objective) -> Plan:
        z, a = len(model.periodic), get_action_feature_count(model.spec)
        flags, states = jnp.zeros(SAMPLE_ROWS, bool), jnp.zeros((SAMPLE_ROWS, z))
        actions, steps = jnp.zeros((SAMPLE_ROWS, a)), flags.astype(int)
        data = Experience(states, actions, states[:, 0], states, flags, flags, steps)
        statistics = make_zeros(lambda: compute_task_statistics(model, objective, data, None))
        values = self._make_empty_values(model, statistics)
        plan = Plan(statistics, values, jnp.array(False), jnp.array(False), None)
        return plan._replace(
            library=self._make_empty_library(model, objective, plan) if self.horizon > 1 else None
        )

    def plan(
        self, model: FittedModel, objective: Objective, previous: Plan, data: Experience, key: Array
    ) -> tuple[Plan, Info]:
        plan = self._select_method(model, objective, data, previous.has_values, previous.uses_mpc)
        sweeps, status = np.int64(0), np.int64(Status.OK)
        if is_traced(plan) or plan.has_values or not plan.uses_mpc:
            values, sweeps, status = self._compute_values(
                model, objective, plan, previous.values, data
            )
            plan = plan._replace(values=values)
        if self.horizon > 1 and (is_traced(plan) or plan.uses_mpc):
            library = self._make_empty_library(model, objective, plan)
            if not requires_search(model.spec) and (is_traced(plan) or plan.needs_library):
                library = self._optimize_library(
                    model, objective, plan, previous.library or library, data, key
                )
            plan = plan._replace(library=library)
        return plan, {
            "relevant_dims": plan.statistics.relevant_count,
            "sweeps": sweeps,
            "planner": np.int64(2)
            if self.horizon == 0
            else plan.uses_mpc * (1 + 2 * requires_search(model.spec)),
            "status": status,
        }

    def init_carry(self, model: FittedModel, objective: Objective, plan: Plan) -> Any:
        if self.horizon <= 1:
            return ()
        trajectory = jax.tree.map(
            lambda leaf: leaf[0], self._make_empty_library(model, objective, plan)
        )
        return mpc.WarmStart(trajectory, trajectory.controls[0], jnp.array(False), jnp.array(0))

    def select_action(
        self, model: FittedModel, objective: Objective, plan: Plan, carry: Any, query: Query
    ) -> tuple[Array, Any]:
        values = plan.values
        mode = GREEDY if query.explore is False else jnp.asarray(query.explore, int)

        def back_up() -> Array:
            if self.horizon == 0:
                return values.evaluate_policy(values.subspace.project(query.state)[None], mode)[0]
            return self._build_backups(model, objective, plan.statistics).select_action(
                values, query.state, mode
            )

        if (library := plan.library) is None:
            return back_up() + query.noise, carry
        task = self._build_task(model, objective, plan, query)
        action = compute_if(~plan.uses_mpc, back_up, query.noise * 0) + query.noise
        return compute_if(
            plan.uses_mpc, lambda: mpc.select_action(task, library, carry), (action, carry)
        )

    @jit_stage()
    def _select_method(
        self,
        model: FittedModel,
        objective: Objective,
        data: Experience,
        had_values: Array,
        used_mpc: Array,
    ) -> Plan:
        """A plan with the task's statistics and the length of the lookahead, but no values yet."""
        spec, strictness = model.spec, SCEPTICAL_STRICTNESS if self.sceptical else 1.0
        statistics = compute_task_statistics(
            model, objective, data, strictness if self.relevance else None, had_values & ~used_mpc
        )
        dim_count = statistics.relevant_count
        has_values = (dim_count <= self._count_value_dims(spec)) & (model.history_length == 0)
        # Swinging up takes more steps than iLQR looks ahead.
        has_angle = has_values & (model.periodic & (statistics.relevance > 0)).any()
        may_swing = has_angle | model.periodic[statistics.relevance.argmax()]
        may_swing &= ~statistics.must_survive
        # With few rows, a learned reward seems to depend on more dimensions than it does.
        is_early = (objective.reward is None) & (
            data.valid.sum() < MIN_ROWS_PER_DIM * spec.state_dim
        )
        backup_suffices = statistics.is_uninformed | (has_values & statistics.is_sparse)
        backup_suffices |= is_early & (statistics.is_sparse | may_swing)
        is_constrained = bool(
            spec.has_state_limits or spec.max_action_change or objective.action_change_weight
        )
        uses_mpc = (self.horizon > 1) & (is_constrained | ~backup_suffices)
        # Where the reward has a gradient everywhere, sample states would only add their error.
        has_values &= (statistics.is_sparse | may_swing) & (
            ~uses_mpc | (dim_count <= MAX_DENSE_DIMS)
        )
        return Plan(
            statistics, self._make_empty_values(model, statistics), has_values, uses_mpc, None
        )

    @jit_stage(optimize=True)
    def _compute_values(
        self,
        model: FittedModel,
        objective: Objective,
        plan: Plan,
        previous: ValueFunction,
        data: Experience,
    ) -> tuple[ValueFunction, Array, Array]:
        """The value function, the number of sweeps and the status."""
        backups = self._build_backups(model, objective, plan.statistics)
        settings = len(plan.values.samples), self.alpha, self.rounds, self.sweeps, self.imagine

        def compute() -> tuple[ValueFunction, Array]:
            return backups.compute_values(plan.values.subspace, data, *settings)

        is_needed = plan.has_values | ~plan.uses_mpc
        values, sweeps = compute_if(is_needed, compute, (plan.values, jnp.array(0)))
        if self.horizon:
            values = compute_if(
                ~plan.uses_mpc, lambda: backups.select_policy(values, previous), values
            )
        is_finite = jnp.isfinite(values.gp.weights).all()
        return values, sweeps, jnp.where(is_finite, Status.OK, Status.PLAN_FAILED)

    @jit_stage(optimize=True)
    def _optimize_library(
        self,
        model: FittedModel,
        objective: Objective,
        plan: Plan,
        previous: Trajectory,
        data: Experience,
        key: Array,
    ) -> Trajectory:
        task = self._build_task(model, objective, plan)
        return compute_if(
            plan.needs_library,
            lambda: optimize_library(task, previous, data, key),
            self._make_empty_library(model, objective, plan),
        )

    def _count_samples(self, spec: Spec) -> int:
        default = PAIR_COUNT // len(build_bounded_action_grid(spec, self.actions).features)
        return self.samples or min(max(default, MIN_SAMPLES), MAX_SAMPLES)

    def _count_value_dims(self, spec: Spec) -> int:
        is_coarse = spec.discrete or self.horizon <= 1
        return min(MAX_VALUE_DIMS if is_coarse else MAX_DENSE_DIMS, spec.state_dim)

    def _make_empty_values(self, model: FittedModel, statistics: TaskStatistics) -> ValueFunction:
        count, dims = self._count_samples(model.spec), self._count_value_dims(model.spec)
        subspace = build_subspace(
            statistics, model.periodic, dims, count, self.margin, self.smoothness
        )
        return make_empty_values(subspace, count, get_action_feature_count(model.spec))

    def _build_backups(
        self, model: FittedModel, objective: Objective, statistics: TaskStatistics
    ) -> Backups:
        return Backups(
            model, objective, statistics, build_bounded_action_grid(model.spec, self.actions)
        )

    def _build_task(
        self, model: FittedModel, objective: Objective, plan: Plan, query: Query | None = None
    ) -> ControlTask:
        if query is None:
            state = plan.statistics.mean
            neutral = encode_action(model.spec, jnp.asarray(model.spec.neutral_action))
            ones = jnp.ones_like(neutral)
            query = Query(state, jnp.array(0), neutral, False, 0 * ones, -ones, ones, 0 * state)
        # A search cannot repair a long tail after it changes the first actions.
        horizon = (self.horizon + 1) // 2 if requires_search(model.spec) else self.horizon
        return ControlTask(
            model, objective, plan.statistics, plan.values, plan.has_values, horizon, query
        )

    @jit_stage()
    def _make_empty_library(
        self, model: FittedModel, objective: Objective, plan: Plan
    ) -> Trajectory:
        task = self._build_task(model, objective, plan)
        state_dim = len(task.augment(task.query.state, task.query.noise))
        controls = jnp.zeros((LIBRARY_SIZE, task.horizon, len(task.query.noise)))
        return make_open_loop_guesses(controls, state_dim)
