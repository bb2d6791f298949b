"""The squared-exponential ARD kernel (eq. 6), as a tinygp kernel built by matrix products."""

import jax.numpy as jnp
import tinygp
from jax import Array

from jaxmarl_gp.gp.linalg import CholeskySolution, split_panels


class SquaredExponential(tinygp.kernels.Kernel):
    """k(x, z) = variance · exp(−½ Σ ((x − z) / lengthscales)²): eq. 6 without its noise.

    With a leading axis on both fields it is a sum of such terms, each with its own lengthscales.
    """

    lengthscales: Array  # (d,) or (terms, d)
    variance: Array  # () or (terms,)

    def evaluate(self, X1: Array, X2: Array) -> Array:
        distance = jnp.sum(((X1 - X2) / self.lengthscales) ** 2, axis=-1)
        return jnp.sum(self.variance * jnp.exp(-0.5 * distance))

    def __call__(self, X1: Array, X2: Array | None = None) -> Array:
        """The matrix (n, m) between inputs (n, d) and (m, d), or its diagonal (n,) given one."""
        if X2 is None:
            return jnp.full(len(X1), jnp.sum(self.variance))
        first, *rest = self.compute_terms(X1.reshape(len(X1), -1), X2.reshape(len(X2), -1))
        return sum(rest, first)

    def compute_terms(self, x: Array, z: Array) -> list[Array]:
        """Each term's matrix (n, m) between inputs (n, d) and (m, d)."""
        # Expanding the square is accurate only near the origin, so move the origin to the data.
        x, z = x - z[0], z - z[0]
        pairs = zip(jnp.atleast_2d(self.lengthscales), jnp.atleast_1d(self.variance), strict=True)
        return [
            variance * _compute_unit_kernel(x / scales, z / scales) for scales, variance in pairs
        ]


def _compute_unit_kernel(x: Array, z: Array) -> Array:
    return jnp.exp(x @ z.T - 0.5 * (x * x).sum(1)[:, None] - 0.5 * (z * z).sum(1))


def compute_gradient_sums(
    terms: list[Array], x: Array, solution: CholeskySolution
) -> tuple[Array, Array, Array]:
    """The sums from which the gradient of eq. 7 follows, given G = ½(ααᵀ − K⁻¹).

    G is symmetric, so only its lower half is formed, in panels that stay in the cache.

    Args:
        terms: The matrix (n, n) of each squared-exponential term of the kernel.
        x: Centered inputs (n, d).
        solution: The factorized covariance.

    Returns:
        Σ G_ij k_ij (x_i − x_j)² of shape (terms, d), Σ G_ij k_ij of shape (terms,), and tr G.
    """
    n, d = x.shape
    powers = jnp.column_stack([x * x, x, jnp.ones(n)])
    distances, total, trace = jnp.zeros((len(terms), d)), jnp.zeros(len(terms)), jnp.zeros(())
    for part in split_panels(n):
        start, stop = part.start, part.stop
        panel, rows = solution.gradient_rows(start, stop), x[start:stop]
        mirrored = panel * jnp.where(jnp.arange(stop) < start, 2.0, 1.0)
        sums = jnp.stack([(mirrored * k[start:stop, :stop]) @ powers[:stop] for k in terms])
        distances += (
            sums[..., :d] - 2 * rows * sums[..., d:-1] + rows * rows * sums[..., -1:]
        ).sum(1)
        total += sums[..., -1].sum(1)
        trace += jnp.trace(panel[:, start:])
    return distances, total, trace
