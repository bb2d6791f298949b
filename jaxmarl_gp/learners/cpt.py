"""MBRL-CPT (Chen, Wei, Wu and Cao, 2013): a world model, a planner and exploration, assembled."""

import dataclasses
import functools
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmarl_gp.action_encoding import (
    decode_action,
    encode_action,
    get_action_feature_count,
)
from jaxmarl_gp.buffer import select_rows
from jaxmarl_gp.control_flow import compute_if, jit_stage, strip_weak_types
from jaxmarl_gp.gp.precision import is_traced
from jaxmarl_gp.gp.semiparametric import BLOCK_ROWS
from jaxmarl_gp.learners import exploration
from jaxmarl_gp.learners.disturbance import update_disturbance
from jaxmarl_gp.learners.team import Team
from jaxmarl_gp.model_protocols import Experience, History, Query
from jaxmarl_gp.models import GPWorldModel, Model
from jaxmarl_gp.models.gp_model import GPModel, PriorMean
from jaxmarl_gp.models.outliers import mask_outliers
from jaxmarl_gp.objective import Objective, RewardFunction, validate_reward
from jaxmarl_gp.planning.action_grid import MAX_DISCRETE_ACTIONS
from jaxmarl_gp.planning.feature_selection import compute_relevance
from jaxmarl_gp.planning.lookahead import (
    MIN_SAMPLES,
    PAIR_COUNT,
    PLANNER_NAMES,
    SCEPTICAL_STRICTNESS,
    LookaheadPlanner,
)
from jaxmarl_gp.planning.task_statistics import sample_rows
from jaxmarl_gp.protocols import Info, Learner, static, validate_ranges
from jaxmarl_gp.types import Spec, StepContext, Transitions

MIN_BUFFER_ROWS = 1024  # a buffer grows fourfold from here, and each size is compiled


class CPTState(NamedTuple):
    model: Any  # a `FittedModel`
    plan: Any  # the planner's
    row_count: Array  # () the transitions of the last update

    @property
    def relevance(self) -> Array:
        """Of each observation dimension (state_dim,), from 0 to 1, by the default planner."""
        return self.plan.statistics.relevance[: self.model.spec.state_dim]


class Carry(NamedTuple):
    history: History
    disturbance: Array  # (z,) the estimated offset of the model's predictions
    planner: Any


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class CPT(Learner):
    """Learn a model from all transitions so far, and plan on it.

    Attributes:
        reward: The function `(obs, action, next_obs) -> reward` in JAX, or None to learn it.
        discount: γ. By default lookahead is undiscounted, and values look a third of a trial ahead.
        caution: Uncertainty penalty. The greedy policy subtracts
            caution · reward range · model uncertainty from each reward.
        limit_margin: The standard deviations by which predicted states must clear their limits.
        action_damping: With a saturating reward, each step of a lookahead costs this fraction of
            the reward range per squared deviation from the action at which the plan settles.
        optimism: UCB coefficient. The exploration policy adds optimism · reward_std to each reward.
        curiosity: Exploration bonus. It adds curiosity · reward range · novelty to each reward.
        boldness: The largest standard deviation of random actions, in half ranges.
        jitter: The standard deviation of the noise on planned exploring actions, in half ranges.
        update_growth: Within a trial, update whenever the data has grown by this fraction. With
            None, update only between trials.
        model: A `WorldModel` in place of the GPs, which the next settings configure.
        kernel: A tinygp kernel for the dynamics' standardized inputs.
        prior_mean: The user's physics `(obs, action) -> next_obs` in JAX, which the GPs correct.
        history: The most past steps that the dynamics may depend on. By default up to 4, while
            the planning state has at most 12 dimensions.
        support: The inducing inputs of each GP. It is exact up to so many rows.
        sparsity: The strength of the prior that switches off inputs.
        warp: Whether a saturating reward is learned on a logarithmic scale.
        tracking: Whether to detect changes in the companions, and discount earlier data.
        observe_actions: Whether the learner sees its companions' actions after each step.
        planner: A `Planner` in place of the default, which the next settings configure.
        horizon: Steps of lookahead. With 1 it always acts by one backup, and with 0 by GR_π.
        relevance: Whether values are kept over the relevant dimensions only.
        sceptical: Whether relevance requires four times the evidence, and the dynamics of the
            relevant dimensions are then fitted again without the others.
        samples: The number of sample states. By default 256, and up to 1,024 with few actions.
        actions: The size of the action set of a continuous action.
        alpha: α of eq. 13: how strongly sample states concentrate where the value is high.
        margin: How far sample states extend beyond the visited ones, as a fraction of their range.
        smoothness: GR_v's length scales, in spacings of the sample states.
        imagine: Whether sample states may be states that were never visited.
        rounds: How often sample states are selected in an update.
        sweeps: The most backups in a round.
        central: Whether, on a team task, one learner takes the joint action.
    """

    algorithm_version: ClassVar[int] = 3
    compiles_stages: ClassVar[bool] = True

    reward: RewardFunction | None = static(None)
    discount: float | None = None
    caution: float | None = None
    limit_margin: float = 3.0
    action_damping: float = 0.05
    optimism: float = 2.0
    curiosity: float = 0.0
    boldness: float = 1.0
    jitter: float = 0.05
    update_growth: float | None = static(0.5)
    model: Any = static(None)
    kernel: Any = None
    prior_mean: PriorMean | None = static(None)
    history: int | None = static(None)
    support: int = static(128)
    sparsity: float = static(1.0)
    warp: bool = static(True)
    tracking: bool = static(True)
    observe_actions: bool = static(False)
    planner: Any = static(None)
    horizon: int = static(25)
    relevance: bool = static(True)
    sceptical: bool = static(False)
    samples: int | None = static(None)
    actions: int = static(13)
    alpha: float = 4.0
    margin: float = 0.15
    smoothness: float = 0.9
    imagine: bool = static(True)
    rounds: int = static(2)
    sweeps: int = static(60)
    central: bool = static(False)

    def specialize(self, spec: Spec) -> Learner:
        """On a team task, a `Team` of such learners, unless it is `central` or observes actions.

        Members who observe each other's actions have the same data, so each can fit the same
        model, solve the same joint plan and apply its own part. That is computed once.
        """
        if len(spec.seats) > 1 and not (self.central or self.observe_actions):
            # Companions who learn leave transient patterns in the data, and change all the time.
            member = dataclasses.replace(self, sceptical=True, tracking=False)
            return Team(member=member).specialize(spec)
        if not is_traced(self):
            self._validate(spec)
        return self

    def init(self, spec: Spec, key: Array) -> CPTState:
        state = self._init(spec)
        if self.planner is None and not is_traced((self, key)):  # see `Plan.library`
            state = state._replace(plan=state.plan._replace(library=None))
        return state

    def update(
        self, spec: Spec, state: CPTState, data: Transitions, key: Array
    ) -> tuple[CPTState, Info]:
        model_key, plan_key = jax.random.split(key)
        data, row_count, excluded_count = self._clean(spec, data)
        model, fit_info = self._world_model.fit(state.model, data, model_key)
        steps = _encode_transitions(model, data)
        restricts = self.sceptical and self.relevance and self.model is None
        if restricts and (is_traced(model) or model.has_new_estimates):
            is_relevant = _select_relevant_dims(model, self._objective, steps)
            model = self._world_model.restrict_to(model, data, is_relevant)
        plan, plan_info = self._planner.plan(model, self._objective, state.plan, steps, plan_key)
        info = {"excluded_rows": excluded_count, **fit_info, **plan_info}
        if spec.agent_count > 1:
            info["observed_actions"] = np.bool_(self.observe_actions)
        fit_status, plan_status = (part.get("status", 0) for part in (fit_info, plan_info))
        info["status"] = jnp.where(fit_status, fit_status, plan_status)
        return CPTState(model, plan, row_count), info

    def init_carry(self, spec: Spec, state: CPTState) -> Carry:
        model, action = state.model, jnp.zeros(get_action_feature_count(spec))
        history = History.from_rest(jnp.zeros(spec.state_dim), action, model.max_history)
        carry = self._planner.init_carry(model, self._objective, state.plan)
        return strip_weak_types(Carry(history, jnp.zeros(len(model.periodic)), carry))

    def act(
        self,
        spec: Spec,
        state: CPTState,
        carry: Carry,
        context: StepContext,
        key: Array,
        *,
        explore: Any,
    ) -> tuple[Array, Carry]:
        model, previous_action = state.model, encode_action(spec, context.previous_action)
        at_rest = History.from_rest(context.obs, previous_action, model.max_history)
        advanced = carry.history.advance(previous_action, context.obs)
        history = jax.tree.map(functools.partial(jnp.where, context.step == 0), at_rest, advanced)
        planning_state, disturbance = model.encode(history), carry.disturbance
        if spec.exogenous:
            step = model.encode(carry.history), previous_action, planning_state
            updated = update_disturbance(model, disturbance, *step)
            disturbance = jnp.where((context.step > 0) & (state.row_count > 0), updated, 0.0)

        must_survive = (
            self.planner is None and spec.terminates and state.plan.statistics.must_survive
        )
        random_action, noise, low, high = exploration.sample_exploration(
            spec, context, key, explore, state.row_count, self.boldness, self.jitter, must_survive
        )
        query = Query(
            planning_state, context.step, previous_action, explore, noise, low, high, disturbance
        )

        def plan() -> tuple[Array, Any]:
            return self._planner.select_action(
                model, self._objective, state.plan, carry.planner, query
            )

        if explore is False:
            action, planner_carry = plan()
        else:
            is_ready = (state.row_count > 0) & ~jnp.logical_and(
                explore, self._is_undirected(spec, state.plan, context.step)
            )
            action, planner_carry = compute_if(is_ready, plan, (random_action, carry.planner))
        action = decode_action(spec, action if spec.discrete else jnp.clip(action, low, high))
        return action, strip_weak_types(Carry(history, disturbance, planner_carry))

    def get_model(self, spec: Spec, state: CPTState, agent: int | None = None) -> Model:
        if agent is not None:
            spec.get_action_slice(agent)
        return Model(state.model)

    def requires_history(self, spec: Spec, state: CPTState) -> bool:
        return bool(np.any(state.model.history_length) or self._objective.action_change_weight)

    def get_update_steps(self, spec: Spec, prior_steps: int) -> tuple[int, ...]:
        growth = self.update_growth
        return () if growth is None else exploration.schedule_updates(spec, prior_steps, growth)

    def get_labels(self) -> dict[str, tuple[str, ...]]:
        return {"planner": PLANNER_NAMES} if self.planner is None else {}

    def estimate_memory(self, spec: Spec, row_count: int) -> int:
        inputs = spec.state_dim + get_action_feature_count(spec) + spec.companion_dim
        models = 8 * (spec.state_dim + 2) * (self.support + inputs) ** 2
        data = row_count * (8 * self.support + spec.state_dim**2 + 60 * inputs)
        return 8 * (8 * PAIR_COUNT * (self.samples or MIN_SAMPLES) + models + data)

    def compress_state(self, state: CPTState) -> CPTState:
        if not isinstance(state.model, GPModel):
            return state
        return state._replace(model=dataclasses.replace(state.model, posteriors=None))

    def restore_state(self, spec: Spec, compressed: CPTState, data: Transitions) -> CPTState:
        if not isinstance(compressed.model, GPModel):
            return compressed
        seen = data.valid & (np.arange(len(data.valid)) < compressed.row_count)
        data = self._clean(spec, dataclasses.replace(data, valid=seen))[0]
        return compressed._replace(model=self._world_model.restore(compressed.model, data))

    @jit_stage(1)
    def _init(self, spec: Spec) -> CPTState:
        model = self._world_model.init(spec)
        return CPTState(model, self._planner.init(model, self._objective), jnp.array(0))

    @property
    def _objective(self) -> Objective:
        weight = getattr(self.reward, "action_change_weight", 0.0)
        return self._configure(Objective, action_change_weight=weight)

    @property
    def _world_model(self) -> Any:
        return self.model or self._configure(
            GPWorldModel, setpoints=getattr(self.reward, "setpoints", ())
        )

    @property
    def _planner(self) -> Any:
        return self.planner or self._configure(LookaheadPlanner)

    def _configure(self, component: Any, **settings: Any) -> Any:
        """A component whose other fields take this learner's settings of the same names."""
        names = {field.name for field in dataclasses.fields(component)} - set(settings)
        return component(**settings, **{name: getattr(self, name) for name in names})

    def _validate(self, spec: Spec) -> None:
        weights = ("caution", "limit_margin", "optimism", "curiosity", "boldness", "jitter")
        ranges = dict.fromkeys(
            (*weights, "action_damping", "alpha", "margin", "sparsity", "update_growth"), (0, 1e6)
        )
        validate_ranges(
            self,
            **ranges,
            smoothness=(0.1, 1e3),
            samples=(16, 8192),
            actions=(3, MAX_DISCRETE_ACTIONS),
            rounds=(1, 1e3),
            sweeps=(1, 1e6),
            horizon=(0, 1e3),
            history=(0, 32),
            support=(16, MIN_BUFFER_ROWS),
        )
        if self.discount is not None and not 0 <= self.discount < 1 + 1e-12 * spec.terminates:
            raise ValueError(
                f"discount must be in [0, 1), or 1 if episodes terminate, got {self.discount}"
            )
        if self.reward is not None:
            validate_reward(spec, self.reward)
        if spec.discrete and (count := get_action_feature_count(spec)) > MAX_DISCRETE_ACTIONS:
            raise ValueError(
                f"CPT supports {MAX_DISCRETE_ACTIONS} discrete actions, summed over the action's "
                f"dimensions, got {count}"
            )
        if spec.discrete and self.observe_actions:
            low, high = spec.companion_low, spec.companion_high
            if np.sum(np.subtract(high, low) + 1) > MAX_DISCRETE_ACTIONS:
                raise ValueError(
                    f"observe_actions supports {MAX_DISCRETE_ACTIONS} discrete actions, summed "
                    f"over the companions, got companion_low={low} and companion_high={high}"
                )
        action_change_weight = self._objective.action_change_weight
        if spec.discrete and action_change_weight:
            raise ValueError("action_change_weight requires continuous actions, got discrete=True")
        is_constrained = spec.has_state_limits or spec.max_action_change or action_change_weight
        if self.planner is None and self.horizon <= 1 and is_constrained:
            raise ValueError(
                "state limits, max_action_change and action_change_weight require horizon > 1, "
                f"got horizon={self.horizon}"
            )

    def _clean(self, spec: Spec, data: Transitions) -> tuple[Transitions, Array, Array]:
        """The data in a buffer of a standard size without outliers, its rows, and those masked."""
        if is_traced(data):
            size = BLOCK_ROWS * -(-max(len(data.valid), self.support) // BLOCK_ROWS)
        else:
            data, size = jax.device_get(data), MIN_BUFFER_ROWS
            while data.valid[size:].any():
                size *= 4 if size < 16 * MIN_BUFFER_ROWS else 2
        rows = np.arange(size)
        resized = select_rows(data, np.minimum(rows, len(data.valid) - 1))
        valid = resized.valid & (rows < len(data.valid))
        return _mask_outliers(spec, dataclasses.replace(resized, valid=valid))

    def _is_undirected(self, spec: Spec, plan: Any, step: Array) -> Array | bool:
        """Whether to act randomly: if no plan finds a sparse reward, and while no reward has
        depended on the state, in a trial's last quarter or if there are too many dimensions.
        """
        if self.planner is not None or spec.has_state_limits:
            return False
        is_random_phase = ~plan.has_values | (4 * step // spec.trial_steps == 3)
        return plan.misses_reward | (plan.statistics.is_uninformed & is_random_phase)


_encode_transitions = jit_stage()(Experience.from_transitions)


@jit_stage()
def _select_relevant_dims(model: GPModel, objective: Objective, steps: Experience) -> Array:
    relevance = compute_relevance(model, objective, sample_rows(steps), SCEPTICAL_STRICTNESS)[0]
    return relevance[: model.spec.state_dim] > 0


@jit_stage(0)
def _mask_outliers(spec: Spec, data: Transitions) -> tuple[Transitions, Array, Array]:
    cleaned = mask_outliers(spec, data)
    row_count = jnp.max((1 + jnp.arange(len(data.valid))) * data.valid)
    return cleaned, row_count, data.valid.sum() - cleaned.valid.sum()
