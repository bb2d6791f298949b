"""Choosing sample states by eq. 13."""

import chex
import jax.numpy as jnp
from jax import Array

from jaxmarl_gp.gp.sparse import select_cholesky_pivots
from jaxmarl_gp.planning.bellman import VALUE_NOISE
from jaxmarl_gp.planning.subspace import StateSubspace


def select_samples(
    subspace: StateSubspace,
    candidates: Array,
    values: Array,
    allowed: Array,
    count: int,
    alpha: Array | float,
) -> tuple[Array, Array]:
    """Add candidates one at a time by α · E[V] + ½ log var[V] under GR_v (eq. 13 with β = 1).

    Args:
        subspace: Defines GR_v's kernel.
        candidates: Points (n, r).
        values: E[V] at each (n,), which is scaled to [0, 1]. Infinite for one that must be kept.
        allowed: Which may be selected (n,).
        count: How many to select.
        alpha: How strongly the samples concentrate where the value is high.

    Returns:
        The selected indices (count,), and which of them (count,) are valid.
    """
    chex.assert_shape([values, allowed], (len(candidates),))
    finite = allowed & jnp.isfinite(values)
    min_value = values.min(where=finite, initial=jnp.inf)
    span = values.max(where=finite, initial=-jnp.inf) - min_value
    utility = jnp.where(
        finite, alpha * (values - min_value) / jnp.where(span > 0, span, 1.0), 100.0
    )
    # exp(2U) has the same maximum as U, and needs no logarithm at each step.
    weight = jnp.exp(2 * utility)
    selected, variance = select_cholesky_pivots(
        lambda i: subspace.evaluate_kernel(candidates[i][None], candidates)[0],
        jnp.where(allowed, 1 + VALUE_NOISE, 0.0),
        count,
        lambda variance: weight * (variance - VALUE_NOISE),
    )
    return selected, variance > 0
