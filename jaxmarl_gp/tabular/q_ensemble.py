"""The members' Q-tables, learned from a replay buffer, and their weighted ensemble.

A member's Q(s, a) is the mean of r + γ V(s') over its own samples of that pair, which is what
Q-learning with step size 1/n gives when they are replayed. Without samples it is `initial_q`.
"""

from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax import Array


class TabularReplayBuffer(NamedTuple):
    """The newest samples of each state-action pair. Each field is (slots, actions, states)."""

    member: Array  # int: the member that trains on the sample, or −1 for an empty slot
    reward: Array
    next_state: Array  # int
    nonterminal: Array  # bool

    @property
    def valid(self) -> Array:
        return self.member >= 0

    def owned(self, members: int) -> Array:
        """The mask (members, slots, actions, states) of each member's samples."""
        return self.member == jnp.arange(members)[:, None, None, None]

    def compute_targets(self, value: Array, discount: float) -> Array:
        """y(x) of eq. 1 for each sample: r + γ V(s'), given V (states,)."""
        chex.assert_shape(value, self.reward.shape[-1:])
        return self.reward + discount * self.nonterminal * value[self.next_state]


def init_buffer(slots: int, actions: int, states: int) -> TabularReplayBuffer:
    shape = slots, actions, states
    return TabularReplayBuffer(
        jnp.full(shape, -1, jnp.int32),
        jnp.zeros(shape),
        jnp.zeros(shape, jnp.int32),
        jnp.zeros(shape, bool),
    )


def insert_samples(
    buffer: TabularReplayBuffer, new: TabularReplayBuffer, action: Array, state: Array
) -> TabularReplayBuffer:
    """Insert the valid rows (n,) of `new` before the older samples of their pairs."""
    chex.assert_equal_shape([*new, action, state])
    slots, actions, states = buffer.member.shape
    pair = jnp.where(new.valid, action * states + state, actions * states)
    newest_first = len(pair) - 1 - jnp.argsort(pair[::-1])
    pair = pair[newest_first]
    slot = jnp.arange(len(pair)) - jnp.searchsorted(pair, pair)
    new_counts = jnp.zeros(actions * states, int).at[pair].add(1, mode="drop")
    source = jnp.maximum(jnp.arange(slots)[:, None] - new_counts, 0)

    def insert_field(old: Array, rows: Array) -> Array:
        shifted = jnp.take_along_axis(old.reshape(slots, -1), source, axis=0)
        rows = rows[newest_first].astype(old.dtype)
        return shifted.at[slot, pair].set(rows, mode="drop").reshape(old.shape)

    return jax.tree.map(insert_field, buffer, new)


def compute_member_tables(
    buffer: TabularReplayBuffer, members: int, targets: Array, initial_q: Array | float
) -> Array:
    """a_i(x) of eq. 1: each member's Q-table (members, actions, states)."""
    chex.assert_equal_shape([buffer.reward, targets])
    owned = buffer.owned(members)
    visits = owned.sum(1)
    return jnp.where(visits > 0, (owned * targets).sum(1) / jnp.maximum(visits, 1), initial_q)


def compute_member_errors(buffer: TabularReplayBuffer, members: int, targets: Array) -> Array:
    """(y(x) − a_i(x))² over the samples of all members, summed by state (states, members).

    Errors are relative to the range of the targets, so each is at most 1. On a pair that a member
    has not visited its error is 1, since an unchanged entry must not count as converged.
    """
    valid = buffer.valid
    span = targets.max(where=valid, initial=-jnp.inf) - targets.min(where=valid, initial=jnp.inf)
    residuals = targets - compute_member_tables(buffer, members, targets, 0.0)[:, None]
    visited = buffer.owned(members).any(1, keepdims=True)
    errors = jnp.where(visited, (residuals / jnp.where(span > 1e-9, span, 1)) ** 2, 1)
    return jnp.sum(errors * valid, axis=(1, 2)).T


def run_q_iteration(
    buffer: TabularReplayBuffer, weights: Array, discount: float, initial_q: Array, sweeps: int
) -> Array:
    """The ensemble Σ w_i(s) a_i(s, a) (actions, states), for weights (states or 1, members).

    All members replay their samples `sweeps` times, and take V from the ensemble. That is linear
    in the targets, so no sweep needs to build the members' own tables.
    """
    chex.assert_shape(weights, ({1, buffer.reward.shape[-1]}, None))
    owned = buffer.owned(weights.shape[1])
    member_weights = weights.T[:, None, None] / jnp.maximum(owned.sum(1, keepdims=True), 1)
    sample_weights = jnp.sum(owned * member_weights, axis=0)
    intercept = initial_q + jnp.sum(sample_weights * (buffer.reward - initial_q), axis=0)
    coefficients = discount * sample_weights * buffer.nonterminal

    def compute_q(value: Array) -> Array:
        def add_slot(q: Array, slot: tuple[Array, Array]) -> tuple[Array, None]:
            return q + slot[0] * value[slot[1]], None

        # Unrolled, this fuses with the gather, and is five times as fast as a sum over the slots.
        return jax.lax.scan(add_slot, intercept, (coefficients, buffer.next_state), unroll=4)[0]

    value = jnp.full_like(intercept[0], initial_q)
    return compute_q(jax.lax.fori_loop(1, sweeps, lambda _, value: compute_q(value).max(0), value))
