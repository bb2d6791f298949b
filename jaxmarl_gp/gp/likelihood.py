"""The log marginal likelihood of eq. 7, and its gradient in closed form."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxmarl_gp.gp.blocked_cholesky import Elimination, factorize, solve_weights
from jaxmarl_gp.gp.linalg import require_float64


class Hyperparameters(NamedTuple):
    """The parameters of eq. 6, in the units of the data."""

    lengthscales: Array  # (d,)
    signal_variance: Array  # ()
    noise_variance: Array  # ()


def reshape_dataset(x: Array, y: Array) -> tuple[Array, Array]:
    """Inputs (n, d) and targets (n,), also from inputs (n,) and targets (n, 1)."""
    rows = x.shape[:1]
    if x.ndim not in (1, 2) or x.size == 0:
        raise ValueError(f"inputs must have shape (n, d) with n, d ≥ 1, got {x.shape}")
    if y.shape not in (rows, (*rows, 1)):
        raise ValueError(f"targets must have shape {rows} to match inputs {x.shape}, got {y.shape}")
    return x.reshape(len(x), -1), y.reshape(-1)


def log_marginal_likelihood(
    hyper: Hyperparameters, x: Array, y: Array, mask: Array | None = None
) -> Array:
    """log p(y | x) of a zero-mean GP (eq. 7), with no prior, jitter or standardization.

    It needs float64, works under `jit`, `vmap` and `grad`, and is NaN for a singular covariance.

    Args:
        hyper: The kernel's parameters.
        x: Inputs (n, d).
        y: Targets (n,).
        mask: Valid rows (n,). The others may hold anything, even NaN.
    """
    x, y = reshape_dataset(jnp.asarray(x), jnp.asarray(y))
    require_float64(x, y)
    if mask is not None:
        x = jnp.where(mask[:, None], x, x[jnp.argmax(mask)])
        y = jnp.where(mask, y, 0.0)
    scales, signal, noise = (jnp.asarray(value, float) for value in hyper)
    scales = jnp.broadcast_to(scales, x.shape[1:])
    hyper = Hyperparameters(scales, signal.reshape(()), noise.reshape(()))
    return _compute_likelihood(hyper, x - x[0], y, mask)


def _factorize(
    hyper: Hyperparameters, x: Array, y: Array, mask: Array | None
) -> tuple[Array, list[Elimination]]:
    n, z = len(y), x / hyper.lengthscales
    half_norms = 0.5 * (jnp.log(hyper.signal_variance) - (z * z).sum(1))
    # One product of these gives the exponent of eq. 6.
    left = jnp.column_stack([z, half_norms, jnp.ones(n)])
    right = jnp.vstack([z.T, jnp.ones(n), half_norms])

    def evaluate_columns(columns: slice) -> Array:
        return jnp.exp(left[columns.start :] @ right[:, columns])

    return factorize(evaluate_columns, hyper.noise_variance, y, mask)


@jax.custom_jvp
def _compute_likelihood(hyper: Hyperparameters, x: Array, y: Array, mask: Array | None) -> Array:
    return _factorize(hyper, x, y, mask)[0]


@_compute_likelihood.defjvp
def _compute_likelihood_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    """All derivatives follow from M = (ααᵀ − K⁻¹) ∘ K, whose rows sum to α ∘ y − 1.

    K⁻¹ grows from its last panel to its first (Takahashi's recurrence), by products that include
    no triangle of zeros.
    """
    ((scales, signal, noise), x, y, mask), (d_hyper, d_x, d_y, _) = primals, tangents
    value, steps = _factorize(*primals)
    inverse, weights, diagonal = jnp.zeros((0, 0)), solve_weights(steps), jnp.zeros(0)
    quadratic, product = jnp.zeros_like(scales), jnp.zeros_like(x)  # diag(xᵀ M x) and M x
    for (_, root), covariance, factor, _ in reversed(steps):
        width, start = len(root), len(x) - len(covariance)
        multipliers = root @ factor.T
        below = inverse @ -multipliers.T
        block = root @ root.T - multipliers @ below
        columns = jnp.vstack([block, below])
        inverse = jnp.hstack([columns, jnp.vstack([below.T, inverse])])
        diagonal = jnp.hstack([jnp.diagonal(block), diagonal])
        own, later = slice(start, start + width), slice(start + width, None)
        entries = (weights[start:, None] * weights[own] - columns) * covariance
        partial = entries @ x[own]
        multiplicity = jnp.where(jnp.arange(len(entries)) < width, 1.0, 2.0)
        quadratic += multiplicity @ (partial * x[start:])
        # The compiler drops this line unless x is differentiated too.
        product = product.at[start:].add(partial).at[own].add(entries[width:].T @ x[later])
    row_sums, valid = weights * y - 1, jnp.ones_like(y) if mask is None else mask
    by_noise = 0.5 * valid @ (weights**2 - diagonal)
    return value, (
        (row_sums @ x**2 - quadratic) / scales**3 @ d_hyper.lengthscales
        + (0.5 * valid @ row_sums - noise * by_noise) / signal * d_hyper.signal_variance
        + by_noise * d_hyper.noise_variance
        + jnp.sum((product - row_sums[:, None] * x) / scales**2 * d_x)
        - weights @ d_y
    )
