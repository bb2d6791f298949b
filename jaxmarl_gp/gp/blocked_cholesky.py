"""A Cholesky factor K = L Lᵀ in panels of rows, so that nearly all work is in matrix products.

XLA multiplies matrices far faster than LAPACK solves with them. Only the small diagonal blocks are
inverted, and only the lower half of K is evaluated.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxmarl_gp.gp.linalg import add_diagonal, compute_inverse_cholesky, split_panels

PANEL_THRESHOLDS = (48, 112, 256, 512, 1024, 1536, 2048)


class Panel(NamedTuple):
    """The w rows of L that start at row s."""

    left: Array  # (w, s) before the diagonal block
    root: Array  # (w, w) the inverse transpose of the diagonal block


class Elimination(NamedTuple):
    """What the factorization computed for the w columns that start at s."""

    panel: Panel
    covariance: Array  # (n − s, w) K on and below the diagonal block
    below: Array  # (n − s − w, w) L below the diagonal block
    whitened: Array  # (w,) these rows of L⁻¹y


def factorize(
    evaluate_columns: Callable[[slice], Array], noise: Array, y: Array, mask: Array | None
) -> tuple[Array, list[Elimination]]:
    """log N(y; 0, K) of eq. 7 by a left-looking Cholesky, and each panel's results.

    Args:
        evaluate_columns: The kernel (n − s, w) of the columns s:s + w, from row s on.
        noise: The variance () on the diagonal of K.
        y: Targets (n,), zero outside the mask.
        mask: Valid rows (n,). The others are rows of the identity.
    """
    row_count = len(y) if mask is None else mask.sum()
    steps, previous = [], jnp.zeros((len(y), 0))
    for columns in split_panels(len(y), PANEL_THRESHOLDS):
        start, width = columns.start, columns.stop - columns.start
        covariance = evaluate_columns(columns)
        covariance = add_diagonal(covariance, noise, None if mask is None else mask[start:])
        schur = covariance - previous @ previous[:width].T if start else covariance
        root = compute_inverse_cholesky(schur[:width])
        below, whitened = schur[width:] @ root, y[:width] @ root
        steps.append(Elimination(Panel(previous[:width], root), covariance, below, whitened))
        previous, y = jnp.hstack([previous[width:], below]), y[width:] - below @ whitened
    terms = [jnp.log(jnp.diagonal(s.panel.root)) - 0.5 * s.whitened**2 for s in steps]
    return jnp.hstack(terms).sum() - 0.5 * row_count * jnp.log(2 * jnp.pi), steps


def solve_weights(steps: list[Elimination]) -> Array:
    """α = K⁻¹y (n,), by back substitution."""
    weights = jnp.zeros(0)
    for step in reversed(steps):
        weights = jnp.hstack([step.panel.root @ (step.whitened - weights @ step.below), weights])
    return weights
