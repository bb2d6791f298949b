"""MLPR: Q-learners combined by weights that differ from region to region (Wang and Han 2008)."""

import dataclasses
import math
import sys
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxmarl_gp.gp.precision import is_traced
from jaxmarl_gp.protocols import Info, Learner, Probes, static, validate_ranges
from jaxmarl_gp.tabular import partition, q_ensemble
from jaxmarl_gp.tabular.partition import Partition
from jaxmarl_gp.tabular.q_ensemble import TabularReplayBuffer
from jaxmarl_gp.types import Spec, Status, StepContext, Transitions, validate_integer

MAX_ENTRIES = 2**27  # state-action pairs × kept × members
# Puts unvisited pairs above max_reward / (1 − discount), so that episodes explore them even if all
# observed rewards are equal.
EXPLORATION_OPTIMISM = 2.0


class MLPRState(NamedTuple):
    anchor_states: Array  # (members, state_dim): ties go to the member with the nearest anchor
    samples: TabularReplayBuffer
    q: Array  # (actions, states) of the ensemble
    optimistic_q: Array  # (actions, states) with EXPLORATION_OPTIMISM, for episodes
    has_optimistic_q: Array  # () bool; if false, exploration is uniform
    unmerged_regions: Partition  # of Table 1
    regions: Partition  # merged by the member with the largest weight


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class MLPR(Learner):
    """Members learn Q-tables from their own samples, and each region has its own member weights.

    If the simulator can be set to any state, a trial is a batch of training pairs, and otherwise an
    episode. Each sample trains one member. After each trial the states are partitioned again.

    Attributes:
        members: The number of Q-learners.
        regions: The maximum number of regions before merging. None is 2 · members − 1.
        pairs: Training pairs in a trial. None is a quarter of all state-action pairs.
        kept: Replay buffer slots for each pair. None is 64, or with training pairs up to 3.
        sweeps: Replays of the buffer after a trial. None is `spec.trial_steps`, at least 100.
        cooperate: Whether members take V(s') from the ensemble, or from their own tables.
        discount: γ.
        weight_rate: The total step size of the gradient descent on a region's weights (eq. 2).
        tolerance: The minimum decrease in error per sample for which a region is split.
        optimism: The initial Q, as a fraction of the range from min_reward / (1 − discount) to
            max_reward / (1 − discount).
        epsilon: The probability of a random action in episodes.
    """

    keeps_history: ClassVar[bool] = False
    runs_episode: ClassVar[bool] = False

    members: int = static(3)
    regions: int | None = static(None)
    pairs: int | None = static(None)
    kept: int | None = static(None)
    sweeps: int | None = static(None)
    cooperate: bool = static(True)
    discount: float = 0.99
    weight_rate: float = 100.0
    tolerance: float = 1e-4
    optimism: float = 0.0
    epsilon: float = 0.2

    def specialize(self, spec: Spec) -> Self:
        if not (spec.state_sizes and spec.discrete):
            raise ValueError(
                f"MLPR requires discrete states and actions, got state_sizes={spec.state_sizes} "
                f"and discrete={spec.discrete}: use CPT for other tasks"
            )
        for name in ("members", "regions", "pairs", "kept", "sweeps"):
            if (size := getattr(self, name)) is not None:
                validate_integer(name, size)
        if not is_traced(self):
            validate_ranges(self, tolerance=(0, 1), optimism=(0, 1), epsilon=(0, 1))
            validate_ranges(self, discount=(0, 0.999999), weight_rate=(0, sys.float_info.max))
        if (entries := self.members * math.prod(self._get_buffer_shape(spec))) > MAX_ENTRIES:
            raise ValueError(
                f"state-action pairs × kept × members is {entries:,}, over the limit of "
                f"{MAX_ENTRIES:,}: lower kept or members"
            )
        return self

    def estimate_memory(self, spec: Spec, row_count: int) -> int:
        splits = self._max_regions * spec.state_dim * max(spec.state_sizes) * self.members
        return (64 + 16 * self.members) * math.prod(self._get_buffer_shape(spec)) + 64 * splits

    def init(self, spec: Spec, key: Array) -> MLPRState:
        grid, shape = spec.state_sizes, self._get_buffer_shape(spec)
        return MLPRState(
            anchor_states=jax.random.uniform(key, (self.members, len(grid))) * jnp.array(grid)
            - 0.5,
            samples=q_ensemble.init_buffer(*shape),
            q=jnp.zeros(shape[1:]),
            optimistic_q=jnp.zeros(shape[1:]),
            has_optimistic_q=jnp.array(False),
            unmerged_regions=partition.init_partition(grid, self._max_regions, self.members),
            regions=partition.init_partition(grid, self.members, self.members),
        )

    def select_probes(
        self, spec: Spec, state: MLPRState, episode: Transitions | None, key: Array
    ) -> tuple[MLPRState, Probes]:
        """Random pairs: unvisited ones first, then those that their region's leader lacks."""
        priority = self._compute_assignment_scores(state).sum(0) + ~state.samples.valid.any(0)
        order = jnp.argsort(1e-6 * jax.random.uniform(key, (priority.size,)) - priority.ravel())
        chosen = jnp.resize(order, (self.pairs or math.ceil(priority.size / 4),))
        action, cell = jnp.unravel_index(chosen, priority.shape)
        obs = _unravel_index(cell, spec.state_sizes)
        return state, Probes(obs, _decode_action(spec, action), jnp.ones(len(chosen), bool))

    def update(
        self, spec: Spec, state: MLPRState, data: Transitions, key: Array
    ) -> tuple[MLPRState, Info]:
        samples = self._assign_samples(spec, state, data)
        grid, rate = spec.state_sizes, self.weight_rate
        targets = samples.compute_targets(state.q.max(0), self.discount)
        errors = q_ensemble.compute_member_errors(samples, self.members, targets).reshape(*grid, -1)
        counts = samples.valid.sum((0, 1)).reshape(grid)

        # Greedy splits can miss a good partition that they found before, so the old one competes.
        old = partition.refit_weights(state.unmerged_regions, errors, counts, rate)
        new = partition.build_partition(errors, counts, self._max_regions, rate, self.tolerance)
        new_error, old_error = (partition.compute_total_error(p, errors) for p in (new, old))
        unmerged = optax.tree.where(new_error < old_error, new, old)
        regions = partition.merge_regions(unmerged, errors, counts, rate)

        q = self._compute_q(spec, samples, regions, self.optimism)
        state = state._replace(samples=samples, q=q, unmerged_regions=unmerged, regions=regions)
        if not spec.supports_set_state:
            optimistic_q = self._compute_q(spec, samples, regions, EXPLORATION_OPTIMISM)
            state = state._replace(optimistic_q=optimistic_q, has_optimistic_q=jnp.array(True))
        return state, {
            "status": jnp.where(jnp.isfinite(q).all(), Status.OK, Status.PLAN_FAILED),
            "regions": unmerged.region_count,
            "merged_regions": regions.region_count,
            "weighted_error": partition.compute_total_error(regions, errors) / counts.sum(),
            "pairs_tried": samples.valid.any(0).mean(dtype=float),
        }

    def act(
        self,
        spec: Spec,
        state: MLPRState,
        carry: Any,
        context: StepContext,
        key: Array,
        *,
        explore: Any,
    ) -> tuple[Array, Any]:
        cell = _ravel_index(context.obs, spec.state_sizes)
        greedy = _decode_action(spec, jnp.asarray(state.q)[:, cell].argmax())
        if explore is False:
            return greedy, carry
        epsilon_key, action_key, tie_key = jax.random.split(
            jax.random.fold_in(key, context.step), 3
        )
        q = jnp.asarray(state.optimistic_q)[:, cell]
        best = jax.random.categorical(tie_key, jnp.where(q == q.max(), 0, -jnp.inf))
        is_random = (jax.random.uniform(epsilon_key) < self.epsilon) | ~state.has_optimistic_q
        action = jnp.where(is_random, spec.sample_action(action_key), _decode_action(spec, best))
        return jnp.where(explore, action, greedy), carry

    @property
    def _max_regions(self) -> int:
        return self.regions or 2 * self.members - 1

    def _get_buffer_shape(self, spec: Spec) -> tuple[int, int, int]:
        slots = self.kept or (min(self.members, 3) if spec.supports_set_state else 64)
        return slots, math.prod(_get_action_sizes(spec)), math.prod(spec.state_sizes)

    def _compute_assignment_scores(self, state: MLPRState) -> Array:
        """Each member's weight at each pair (members, actions, states), over 1 + its visits."""
        weights = state.regions.cell_weights.reshape(-1, self.members)
        return weights.T[:, None] / (1 + state.samples.owned(self.members).sum(1))

    def _assign_samples(
        self, spec: Spec, state: MLPRState, data: Transitions
    ) -> TabularReplayBuffer:
        """The buffer with each new sample given to the member with the highest score."""
        sizes = spec.state_sizes
        cell, next_cell = _ravel_index(data.obs, sizes), _ravel_index(data.next_obs, sizes)
        action = _ravel_index(data.action - jnp.array(spec.action_low), _get_action_sizes(spec))
        distance = jnp.linalg.norm(data.obs - state.anchor_states[:, None], axis=-1) / max(sizes)
        scores = self._compute_assignment_scores(state)[:, action, cell] - 1e-6 * distance
        member = jnp.where(data.valid, scores.argmax(0), -1)
        new = TabularReplayBuffer(member, data.reward, next_cell, ~data.terminated)
        return q_ensemble.insert_samples(state.samples, new, action, cell)

    def _compute_q(
        self, spec: Spec, samples: TabularReplayBuffer, regions: Partition, optimism: float
    ) -> Array:
        """The ensemble's Q-table (actions, states)."""
        bound = 0.0 if spec.terminates else jnp.inf  # the reward after a termination is 0
        low = samples.reward.min(where=samples.valid, initial=bound)
        high = samples.reward.max(where=samples.valid, initial=-bound)
        initial_q = (low + optimism * jnp.where(high > low, high - low, 1)) / (1 - self.discount)
        sweeps = self.sweeps or max(100, spec.trial_steps)

        def iterate_q(weights: Array) -> Array:
            return q_ensemble.run_q_iteration(samples, weights, self.discount, initial_q, sweeps)

        weights = regions.cell_weights.reshape(-1, self.members)
        if self.cooperate:
            return iterate_q(weights)
        member_tables = jax.lax.map(iterate_q, jnp.eye(self.members)[:, None])
        return jnp.einsum("sm,mas->as", weights, member_tables)


def make_q_average(**settings: Any) -> MLPR:
    """The paper's baseline: the same members with equal weights, at its own best `optimism`."""
    return dataclasses.replace(MLPR(regions=1, weight_rate=0.0, optimism=0.3), **settings)


def make_q_learning(**settings: Any) -> MLPR:
    """One Q-learner that receives all samples."""
    return dataclasses.replace(MLPR(members=1), **settings)


def _get_action_sizes(spec: Spec) -> tuple[int, ...]:
    bounds = zip(spec.action_low, spec.action_high, strict=True)
    return tuple(int(high - low) + 1 for low, high in bounds)


def _decode_action(spec: Spec, index: Array) -> Array:
    return jnp.array(spec.action_low) + _unravel_index(index, _get_action_sizes(spec))


def _ravel_index(vector: Array, sizes: tuple[int, ...]) -> Array:
    """The table index (...) of integer-valued vectors (..., len(sizes))."""
    digits = jnp.unstack(jnp.round(vector).astype(int), axis=-1)
    return jnp.ravel_multi_index(digits, sizes, mode="clip")


def _unravel_index(index: Array, sizes: tuple[int, ...]) -> Array:
    return jnp.stack(jnp.unravel_index(index, sizes), axis=-1).astype(float)
