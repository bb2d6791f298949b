"""Subsampling, pivoted Cholesky selection, and conditioning a GP on inducing points."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxmarl_gp.gp.kernel import SquaredExponential
from jaxmarl_gp.gp.linalg import call_lapack, solve_cholesky, split_panels
from jaxmarl_gp.gp.posterior import ROW_BATCH_SIZE, Posterior, split_row_batches


def spread_rows(mask: Array) -> Array:
    """A number (n,) in [0, 1) for each valid row, evenly spread over any run of rows."""
    # Multiples of the golden ratio do not alias with periodic data.
    return jnp.cumsum(mask) * 0.6180339887498949 % 1.0


def subsample_indices(mask: Array, count: int) -> Array:
    """The indices (count,) of an even subsample of the valid rows (n,); invalid ones come last."""
    return jnp.argsort(jnp.where(mask, spread_rows(mask), 2.0))[:count]


def select_cholesky_pivots(
    column: Any, variance: Array, count: int, utility: Any = jnp.log
) -> tuple[Array, Array]:
    """Select candidates one at a time, conditioning a GP on each: a pivoted Cholesky.

    Args:
        column: Maps a candidate's index to its covariance (n,) with all of them.
        variance: Each candidate's variance (n,), noise included; 0 excludes it.
        count: Number of pivots.
        utility: Maps the remaining variances (n,) to the scores (n,) to maximize.

    Returns:
        The indices (count,) in order, and each one's variance (count,) when it was selected.
    """

    def select_pivot(carry: tuple[Array, Array], step: Array) -> tuple[tuple, tuple]:
        factor, remaining = carry
        best = jnp.argmax(jnp.where(remaining > 0, utility(remaining), -jnp.inf))
        row = (column(best) - factor @ factor[best]) * jnp.where(
            remaining[best] > 0, remaining[best], jnp.inf
        ) ** -0.5
        return (factor.at[:, step].set(row), (remaining - row**2).at[best].set(0.0)), (
            best,
            remaining[best],
        )

    # Each step reads the whole factor, so a large one grows by panels.
    factor, results = jnp.zeros((len(variance), 0)), []
    for panel in split_panels(count, (256, 512, 768)):
        factor = jnp.pad(factor, ((0, 0), (0, panel.stop - panel.start)))
        steps = jnp.arange(panel.start, panel.stop)
        (factor, variance), result = lax.scan(select_pivot, (factor, variance), steps)
        results.append(result)
    indices, variances = map(jnp.concatenate, zip(*results, strict=True))
    return indices, variances


def condition_on_inducing_points(fitted: Posterior, x: Array, y: Array, mask: Array) -> Posterior:
    """Condition on all of x (n, d) and y (n,) through as many inducing points as `fitted` has rows.

    This is the variational posterior of Titsias (2009), at O(n m²) time and O(n + m²) memory.
    """
    jitter, count = fitted.jitter, len(fitted.inputs)
    kernel, inputs, valid = _select_inducing_points(fitted, x, mask)
    whiten = solve_cholesky(kernel(inputs, inputs), jitter, jnp.zeros(count), valid).root.T

    def accumulate(sums: tuple[Array, Array], batch: list[Array]) -> tuple:
        x, residual, mask = batch

        def add_batch() -> tuple[Array, Array]:
            features = jnp.where(mask, whiten @ kernel(x, inputs).T, 0.0)
            return sums[0] + features @ features.T, sums[1] + features @ residual

        return lax.cond(mask.any(), add_batch, lambda: sums), None

    batches = [x, jnp.where(mask, y - fitted.prior_mean, 0.0), mask]
    batches = [split_row_batches(a) if len(x) > ROW_BATCH_SIZE else a[None] for a in batches]
    (gram, moment), _ = lax.scan(accumulate, (jnp.zeros((count, count)), jnp.zeros(count)), batches)
    eigenvalues, eigenvectors = call_lapack(jnp.linalg.eigh, gram)
    eigenvalues, basis = jnp.maximum(eigenvalues, 0.0), whiten.T @ eigenvectors
    total = eigenvalues + fitted.noise_variance + jitter
    weights, root = basis @ (moment @ eigenvectors / total), basis * jnp.sqrt(eigenvalues / total)
    return dataclasses.replace(
        fitted.drop_root(),
        kernel=kernel,
        inputs=inputs,
        mask=valid,
        weights=weights,
        root=root,
        exact=False,
    )


def _select_inducing_points(fitted: Posterior, x: Array, mask: Array) -> tuple[Any, Array, Array]:
    """The kernel to use, its inducing points (m, d), and which of them (m,) are needed.

    Far more rows than set the hyperparameters can resolve finer detail. So lengthscales shrink
    by the usual n^(−1/5) of smoothing, if the points then still cover the data to within the noise.
    """
    count = len(fitted.inputs)
    rows = subsample_indices(mask, min(len(x), 4 * count))

    def scale_kernel(factor: Array) -> Any:
        if not isinstance(kernel := fitted.kernel, SquaredExponential):
            return kernel
        return SquaredExponential(factor * kernel.lengthscales, kernel.variance)

    def try_factor(carry: tuple) -> tuple:
        kernel, candidates = scale_kernel(factor := carry[0]), x[rows]
        prior = jnp.where(mask[rows], kernel(candidates) + fitted.jitter, 0.0)
        pivots, residual_variance = select_cholesky_pivots(
            lambda i: kernel(candidates, candidates[i][None])[:, 0], prior, count
        )
        done = (factor == 1) | (residual_variance[-1] < fitted.noise_variance)
        return jnp.where(done, factor, 1.0), done, pivots, residual_variance

    fraction = count / mask.sum()
    first = jnp.where(fraction < 1 / 16, fraction**0.2, 1.0)
    start = first, False, jnp.zeros(count, int), jnp.zeros(count)
    factor, _, pivots, residual_variance = lax.while_loop(
        lambda carry: ~carry[1], try_factor, start
    )
    return scale_kernel(factor), x[rows[pivots]], residual_variance > 0
