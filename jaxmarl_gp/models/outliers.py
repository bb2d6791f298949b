"""Masking transitions that hold an isolated sensor glitch."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxmarl_gp.objective import is_saturating
from jaxmarl_gp.types import Spec, Transitions

MAX_FRACTION = 0.05  # of the rows; anything more frequent is behavior
MAX_MAGNITUDE = 1e100  # the squares of larger values overflow in sums
MAX_COUNT = 128  # per column
# A glitch exceeds every ordinary value by such a factor. A transient has values in between.
VALUE_GAP, SPIKE_GAP, REWARD_GAP = 10.0, 4.0, 1000.0


def mask_outliers(spec: Spec, data: Transitions) -> Transitions:
    """`data` with glitches marked invalid, and with every invalid row a copy of a valid one."""
    numbers = jnp.column_stack(
        jax.tree.leaves((data.obs, data.next_obs, data.reward, data.companion_action))
    )
    valid = data.valid & (jnp.abs(numbers) < MAX_MAGNITUDE).all(1)
    count = valid.sum()
    controlled = ~np.isin(np.arange(spec.state_dim), spec.exogenous)
    # The median of a few evenly spaced rows is robust enough, and needs no full sort.
    rows = jnp.searchsorted(
        jnp.cumsum(valid), 1 + jnp.arange(31) * count // 31, method="compare_all"
    )
    sample = jnp.column_stack([data.obs, data.reward])[rows]
    low, center, high = jnp.sort(sample, axis=0)[np.array([7, 15, 23])]

    distance = jnp.maximum(jnp.abs(data.obs - center[:-1]), jnp.abs(data.next_obs - center[:-1]))
    glitch = _is_beyond_gap(distance, valid, VALUE_GAP).any(1)

    change = (data.next_obs - data.obs) * (
        controlled & ~np.isin(range(spec.state_dim), spec.angles)
    )
    large = _is_beyond_gap(jnp.abs(change), valid & ~glitch, SPIKE_GAP)
    reverts = large & (jnp.abs(change + jnp.roll(change, -1, 0)) < 0.5 * jnp.abs(change))
    spike = (reverts & (data.next_obs == jnp.roll(data.obs, -1, 0))).any(1)
    glitch |= spike | jnp.roll(spike, 1)

    # Sparse and saturating rewards are legitimately isolated, so test only well-spread ones.
    deviation = jnp.abs(data.reward - center[-1])[:, None]
    extreme = _is_beyond_gap(deviation, valid & ~glitch & ~data.terminated, REWARD_GAP)[:, 0]
    ordinary = deviation[:, 0].max(where=valid & ~extreme & ~glitch, initial=0.0)
    is_spread = (high[-1] > low[-1]) & (ordinary > 0.01 * jnp.abs(center[-1]))
    glitch |= extreme & is_spread & ~is_saturating(data.reward, valid & ~extreme & ~glitch)

    valid &= ~glitch | ~(valid & ~glitch).any()
    rows = jnp.where(valid, jnp.arange(len(valid)), valid.argmax())
    return dataclasses.replace(jax.tree.map(lambda leaf: leaf[rows], data), valid=valid)


def _is_beyond_gap(values: Array, mask: Array, factor: float) -> Array:
    """Which of the nonnegative values (n, d) are few and `factor` times any other of the column."""
    values = jnp.where(mask[:, None], values, 0.0)
    magnitudes = jnp.log(values + 1e-300).astype("float32")
    largest = lax.top_k(magnitudes.T, min(MAX_COUNT + 1, len(values)))[0]
    # Each glitch is in two rows. In a dozen rows, a gap is no evidence.
    rank = jnp.arange(1, largest.shape[1])
    few = (rank <= 2 + 2 * MAX_FRACTION * mask.sum()) & (mask.sum() > 12)
    gap = few & (largest[:, :-1] - largest[:, 1:] > np.log(factor)) & (largest[:, 1:] > -600)
    return magnitudes >= jnp.where(gap, largest[:, :-1], jnp.inf).min(1, initial=jnp.inf)
