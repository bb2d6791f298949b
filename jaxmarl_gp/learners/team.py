"""A team in which every agent learns its own best response to the others."""

import dataclasses
import functools
import inspect
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from jaxmarl_gp.control_flow import compute_if
from jaxmarl_gp.gp.precision import is_traced
from jaxmarl_gp.protocols import (
    Compressible,
    HistoryDependent,
    Info,
    Labeled,
    Learner,
    MemoryEstimating,
    ModelBased,
    static,
    validate_ranges,
)
from jaxmarl_gp.types import Spec, StepContext, Transitions

MAX_INITIAL_REWARD_RATIO = 0.1  # of the range of first rewards to that of all, for equal starts


class JointPolicy(NamedTuple):
    states: tuple[Any, ...]  # each agent's learner state
    last_trials: Array  # (agents,) the trial after which each was updated


class TeamState(NamedTuple):
    latest: JointPolicy  # runs the next trial
    best: JointPolicy  # acts greedily
    best_return: Array  # ()
    reward_range: Array  # (2, 2) the minimum and maximum of first rewards and of all rewards
    is_exploring: Array  # (agents,) bool


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class Team(Learner):
    """One copy of a learner per agent, which sees the state, its own action and the team reward.

    A best response can disrupt the others. So where trials start from similar states, the greedy
    team is the joint policy that has earned the highest return, which every member can tell.

    Attributes:
        member: The learner of every agent.
        turns: Whether, after the opening, only one agent updates and explores in each trial.
        opening: The trials after which every agent updates, if they take turns.
        schedule: The agent that updates after each later trial, repeated. By default each in order.
        window: The latest trials that a member learns from.
    """

    algorithm_version: ClassVar[int] = 2
    compiles_stages: ClassVar[bool] = True

    member: Any
    turns: bool = static(False)
    opening: int = 12
    schedule: tuple[int, ...] = static(())
    window: int = static(15)

    @property
    def keeps_history(self) -> bool:  # type: ignore[override]
        return self.member.keeps_history

    def specialize(self, spec: Spec) -> "Team":
        if getattr(self.member, "observe_actions", False):
            raise ValueError(
                "members who observe each other's actions share one plan: train "
                "CPT(observe_actions=True) on the team task, without Team"
            )
        for agent in self.schedule:
            spec.get_action_slice(agent)
        if not is_traced(self):
            validate_ranges(self, opening=(1, np.inf), window=(1, np.inf))
        for agent_spec in set(_get_agent_specs(spec)):
            self.member.specialize(agent_spec)
        return self

    def init(self, spec: Spec, key: Array) -> TeamState:
        specs = _get_agent_specs(spec)
        states = tuple(map(self.member.init, specs, jax.random.split(key, len(specs))))
        policy, empty = JointPolicy(states, jnp.zeros(len(specs), int)), np.array([np.inf, -np.inf])
        reward_range = jnp.asarray(np.stack([empty, empty]))
        return TeamState(
            policy, policy, reward_range[0, 1], reward_range, jnp.ones(len(specs), bool)
        )

    def update(
        self, spec: Spec, state: TeamState, data: Transitions, key: Array
    ) -> tuple[TeamState, Info]:
        trial = jnp.max(data.trial * data.valid)
        agents = np.arange(len(state.is_exploring))
        schedule, turn = jnp.array(self.schedule or agents), trial - 1 - self.opening
        is_due = (agents == schedule[turn % len(schedule)]) | (turn < 0) | (not self.turns)
        is_due |= state.latest.last_trials == 0

        def update_member(agent: int, old: Any, key: Array) -> tuple[Any, Info | None]:
            own = _select_rows(spec, agent, self.window, data, trial)
            arguments = spec.get_agent_spec(agent), self.member, old, own, key
            if is_traced((is_due, old)):
                info = jax.tree.map(jnp.zeros_like, _update.eval_shape(*arguments)[1])
                return compute_if(is_due[agent], lambda: _update(*arguments), (old, info))
            update = inspect.unwrap(_update) if self.member.compiles_stages else _update
            return update(*arguments) if is_due[agent] else (old, None)

        keys = jax.random.split(key, len(agents))
        states, infos = zip(
            *map(update_member, agents.tolist(), state.latest.states, keys), strict=True
        )
        latest = JointPolicy(states, jnp.where(is_due, trial, state.latest.last_trials))
        info = jax.tree.map(
            lambda *values: jnp.array(values).max(), *[i for i in infos if i is not None]
        )

        reward_range, total, has_equal_starts = _summarize_trial(
            state.reward_range, data, trial, spec.trial_steps
        )
        # A return scores a policy only if that policy was trained, and ran the whole trial.
        is_scored = ((state.latest.last_trials > 0) & (state.latest.last_trials < trial)).all()
        best_return = jnp.where(is_scored, jnp.fmax(total, state.best_return), -jnp.inf)
        best = _select(total > state.best_return, state.latest, state.best)
        best = _select(has_equal_starts & jnp.isfinite(best_return), best, latest)
        return TeamState(latest, best, best_return, reward_range, is_due), info

    def init_carry(self, spec: Spec, state: TeamState) -> tuple[Any, ...]:
        return tuple(map(self.member.init_carry, _get_agent_specs(spec), state.latest.states))

    def act(
        self,
        spec: Spec,
        state: TeamState,
        carry: Any,
        context: StepContext,
        key: Array,
        *,
        explore: Any,
    ) -> tuple[Array, Any]:
        policy = state.best if explore is False else _select(explore, state.latest, state.best)
        specs, actions, carries = _get_agent_specs(spec), jnp.zeros(spec.action_dim), list(carry)
        keys = jax.random.split(key, len(specs))
        for agent_spec in dict.fromkeys(specs):  # agents with equal specs share one program
            group = np.flatnonzero([other == agent_spec for other in specs])
            columns = np.array(
                [np.arange(spec.action_dim)[spec.get_action_slice(i)] for i in group.tolist()]
            )

            def act_member(one: tuple, agent_spec: Spec = agent_spec) -> tuple[Array, Any]:
                agent, columns, (own, carry) = one
                own_context = StepContext(
                    *context[:2], *jax.tree.map(lambda a: a[columns], context[2:])
                )
                explores = explore is not False and explore & state.is_exploring[agent]
                return self.member.act(
                    agent_spec, own, carry, own_context, keys[agent], explore=explores
                )

            members = _fill_missing(*[(policy.states[i], carry[i]) for i in group])
            stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *members)
            chosen, new = lax.map(act_member, (group, columns, stacked))
            actions = actions.at[columns].set(chosen)
            for index, agent in enumerate(group):
                carries[agent] = jax.tree.map(lambda leaf, index=index: leaf[index], new)
        return actions, tuple(carries)

    def get_model(self, spec: Spec, state: TeamState, agent: int | None = None) -> Any:
        """One agent's latest model, which takes that agent's action alone."""
        if not isinstance(self.member, ModelBased):
            raise ValueError(f"{type(self.member).__name__} is model-free: it has no model")
        if agent is None:
            raise ValueError(
                f"each member of a team has its own model: pass agent=0 to {len(spec.seats) - 1}"
            )
        return self.member.get_model(spec.get_agent_spec(agent), state.latest.states[agent])

    def requires_history(self, spec: Spec, state: TeamState) -> bool:
        return isinstance(self.member, HistoryDependent) and any(
            map(self.member.requires_history, _get_agent_specs(spec), state.best.states)
        )

    def get_labels(self) -> Any:
        return self.member.get_labels() if isinstance(self.member, Labeled) else {}

    def estimate_memory(self, spec: Spec, row_count: int) -> int:
        if not isinstance(self.member, MemoryEstimating):
            return 0
        return sum(self.member.estimate_memory(s, row_count) for s in _get_agent_specs(spec))

    def compress_state(self, state: TeamState) -> TeamState:
        if not isinstance(self.member, Compressible):
            return state
        latest, best = (
            policy._replace(states=tuple(map(self.member.compress_state, policy.states)))
            for policy in state[:2]
        )
        return state._replace(latest=latest, best=best)

    def restore_state(self, spec: Spec, compressed: TeamState, data: Transitions) -> TeamState:
        if not isinstance(self.member, Compressible):
            return compressed

        def restore(agent: int, state: Any, trial: Array) -> Any:
            own = _select_rows(spec, agent, self.window, data, trial)
            return self.member.restore_state(spec.get_agent_spec(agent), state, own)

        latest, best = (
            policy._replace(states=tuple(map(restore, range(len(policy.states)), *policy)))
            for policy in compressed[:2]
        )
        return compressed._replace(latest=latest, best=best)


def _get_agent_specs(spec: Spec) -> list[Spec]:
    return [spec.get_agent_spec(agent) for agent in range(max(len(spec.seats), 1))]


@functools.partial(jax.jit, static_argnums=0)
def _update(spec: Spec, member: Learner, state: Any, data: Transitions, key: Array) -> tuple:
    return member.update(spec, state, data, key)


def _select_rows(
    spec: Spec, agent: int, window: int, data: Transitions, trial: Array
) -> Transitions:
    """An agent's view of the `window` trials up to `trial`. Rows keep their indices."""
    valid = data.valid & (data.trial > trial - window) & (data.trial <= trial)
    return dataclasses.replace(
        data, action=data.action[:, spec.get_action_slice(agent)], valid=valid
    )


@jax.jit
def _summarize_trial(reward_range: Array, data: Transitions, trial: Array, steps: int) -> tuple:
    """The new reward ranges, the trial's return, and whether trials start from similar states.

    The return is −inf if the trial was truncated before it had `steps` steps.
    """
    rows = data.valid & (data.trial == trial)
    first = data.reward[rows.argmax()]
    rewards = jnp.stack([jnp.full_like(data.reward, first), jnp.where(rows, data.reward, first)])
    low = jnp.minimum(reward_range[:, 0], rewards.min(1))
    high = jnp.maximum(reward_range[:, 1], rewards.max(1))
    first_span, span = high - low
    has_equal_starts = first_span < MAX_INITIAL_REWARD_RATIO * span
    is_complete = (rows.sum() >= steps) | data.terminated.any(where=rows)
    total = jnp.where(is_complete, data.reward.sum(where=rows), -jnp.inf)
    return jnp.column_stack([low, high]), total, has_equal_starts


def _select(condition: Any, if_true: JointPolicy, if_false: JointPolicy) -> JointPolicy:
    if is_traced(condition):
        return optax.tree.where(condition, *_fill_missing(if_true, if_false))
    return if_true if condition else if_false


def _fill_missing(*trees: Any) -> list[Any]:
    """The trees with one structure: a subtree that is None in only some of them becomes zeros."""

    def merge(tree: Any, other: Any) -> Any:
        if tree is None or other is None:
            return jax.tree.map(jnp.zeros_like, other) if tree is None else tree
        structure: Any
        children, structure = jax.tree.flatten(tree, is_leaf=lambda node: node is not tree)
        if structure.num_nodes == 1 and structure.num_leaves == 1:
            return tree
        return structure.unflatten(map(merge, children, structure.flatten_up_to(other)))

    union = functools.reduce(merge, trees)
    return [merge(tree, union) for tree in trees]
