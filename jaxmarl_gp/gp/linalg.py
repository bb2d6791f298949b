"""Cholesky factorization of covariance matrices, safe under `vmap` on every platform."""

from collections.abc import Callable
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import sequential_vmap


def require_float64(*arrays: Array) -> None:
    """Raise TypeError for single precision, in which GP variances are wrong and even negative."""
    for array in arrays:
        if (dtype := jnp.result_type(array)) != jnp.float64:
            raise TypeError(
                f"GP kernels need float64 but got {dtype}: build the inputs and make the call "
                "inside `with jax.enable_x64(True):`"
            )


def call_lapack(function: Callable[..., Any], *matrices: Array) -> Any:
    """Call a `jnp.linalg` function on unbatched matrices, in a loop if under `vmap` on a CPU.

    A batched LAPACK call in jaxlib 0.10 blocks one thread of XLA's pool while it waits for the
    others, so as many concurrent calls as there are cores deadlock. Not reverse-differentiable.
    """
    looped = sequential_vmap(lambda *operands: function(*operands))  # hides static keywords
    return lax.platform_dependent(*matrices, cpu=looped, default=function)


def split_panels(n: int, thresholds: tuple[int, ...] = (64, 256, 256, 1024, 1024)) -> list[slice]:
    """Consecutive slices of range(n): one, and another for each threshold that n exceeds.

    More panels skip more of a triangle's zeros, but each adds to the compile time.
    """
    count = 1 + sum(n > threshold for threshold in thresholds)
    width = 4 * -(-n // (4 * count))  # a multiple of the vector registers' size
    return [slice(start, min(start + width, n)) for start in range(0, n, width)]


@jax.custom_jvp
@jax.jit
def compute_inverse_cholesky(matrix: Array) -> Array:
    """The upper-triangular U (n, n) with U Uᵀ = matrix⁻¹; NaN unless it is positive definite."""
    n = len(matrix)
    chex.assert_shape(matrix, (n, n))

    def invert(matrix: Array) -> Array:
        # LAPACK is column-major, so these transposes copy nothing. Panels skip the zeros of U.
        lower, rows = lax.linalg.cholesky(matrix.T, symmetrize_input=False), []
        for panel in split_panels(n):
            start, width = panel.start, panel.stop - panel.start
            identity = jnp.eye(n - start, width, dtype=matrix.dtype)
            columns = lax.linalg.triangular_solve(
                lower[start:, start:], identity, lower=True, left_side=True
            )
            rows.append(jnp.pad(columns.T, ((0, 0), (start, 0))))
        # triu keeps XLA from folding the transpose into later products, which is slow on a CPU.
        return jnp.triu(jnp.vstack(rows))

    return call_lapack(invert, matrix)


@compute_inverse_cholesky.defjvp
def _compute_inverse_cholesky_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    root = compute_inverse_cholesky(*primals)
    whitened = root.T @ tangents[0] @ root
    return root, -root @ (jnp.triu(whitened) * (1 - 0.5 * jnp.eye(len(root), dtype=root.dtype)))


def add_diagonal(matrix: Array, noise: Array | float, mask: Array | None = None) -> Array:
    """matrix (n, m ≤ n) + noise · I, with the identity in rows and columns not in `mask` (n,)."""
    eye = jnp.eye(len(matrix), matrix.shape[1], dtype=bool)
    noisy = jnp.where(eye, matrix + noise, matrix)
    return noisy if mask is None else jnp.where(mask[:, None] & mask[: matrix.shape[1]], noisy, eye)


class CholeskySolution(NamedTuple):
    """A Gaussian N(0, K) evaluated at targets y. Masked rows are zero throughout."""

    log_density: Array  # () log N(y; 0, K)
    weights: Array  # (n,) α = K⁻¹y
    root: Array  # (n, n) upper-triangular, with root rootᵀ = K⁻¹

    def gradient_rows(self, start: int, stop: int) -> Array:
        """Rows start:stop of ∂ log_density / ∂K = ½(ααᵀ − K⁻¹), up to column `stop`."""
        inverse = self.root[start:stop, start:] @ self.root[:stop, start:].T
        return 0.5 * (self.weights[start:stop, None] * self.weights[:stop] - inverse)


def solve_cholesky(
    kernel_matrix: Array, noise: Array, y: Array, mask: Array | None = None
) -> CholeskySolution:
    """Factorize K = kernel_matrix (n, n) + noise · I over the rows in the mask (n,)."""
    chex.assert_shape(y, kernel_matrix.shape[:1])
    root = compute_inverse_cholesky(add_diagonal(kernel_matrix, noise, mask))
    log_scale, count = jnp.log(jnp.diag(root)).sum(), jnp.asarray(len(y))
    if mask is not None:
        root, y, count = jnp.where(mask, root, 0.0), jnp.where(mask, y, 0.0), mask.sum()
    whitened = y @ root
    log_density = log_scale - 0.5 * (whitened @ whitened + count * jnp.log(2 * jnp.pi))
    return CholeskySolution(log_density, root @ whitened, root)
