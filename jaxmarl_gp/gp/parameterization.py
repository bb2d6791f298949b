"""Kernels as vectors of log hyperparameters, for standardized inputs and targets.

The last entry of every vector is the log of the noise variance. Curvature is the average
information ½ (∂K α)ᵀ K⁻¹ (∂K α) of Gilmour, Thompson and Cullis (1995): it stands in for the
Hessian of eq. 7 at O(n²) a parameter, where the Hessian itself costs O(n³).
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import tinygp
from jax import Array
from jax.flatten_util import ravel_pytree

from jaxmarl_gp.gp.kernel import SquaredExponential, compute_gradient_sums
from jaxmarl_gp.gp.linalg import CholeskySolution, add_diagonal, solve_cholesky
from jaxmarl_gp.gp.newton import QuadraticModel

JITTER = 1e-10  # of the signal variance, which bounds the condition number
NOISE_SLICE = slice(-1, None)

# Where each restart begins: a factor on the lengthscales, and the noise variance.
STARTS = ((1.0, 0.05), (0.25, 0.01), (3.0, 0.3), (0.08, 0.001))


# Maps the factorized covariance to the gradient (p,) of eq. 7 and each parameter's ∂K α (p, n).
Differentiate = Callable[[CholeskySolution], tuple[Array, Array]]


def compute_quadratic_model(
    parameterization: Any, vector: Array, x: Array, y: Array, mask: Array
) -> QuadraticModel:
    """The negative of eq. 7 about `vector` (p,), for inputs (n, d) and targets (n,)."""
    matrix, differentiate = parameterization.linearize(vector, x)
    solution = solve_cholesky(matrix, jnp.zeros(()), y, mask)
    gradient, directions = differentiate(solution)
    whitened = directions @ solution.root
    return QuadraticModel(-solution.log_density, -gradient, 0.5 * whitened @ whitened.T)


@dataclasses.dataclass(frozen=True)
class SquaredExponentials:
    """A sum of squared-exponential ARD terms: each term's lengthscales, then their variances."""

    terms: int
    dim: int

    def pack(self, scales: Any, variance: Any, noise: Any) -> Array:
        scales = jnp.broadcast_to(scales, (self.terms, self.dim)).ravel()
        return jnp.log(jnp.hstack([scales, jnp.broadcast_to(variance, self.terms), noise]))

    def unpack(self, vector: Array) -> tuple[Array, Array]:
        """The lengthscales (terms, d) and variances (terms,)."""
        scales, variances = jnp.split(jnp.exp(vector[:-1]), [self.terms * self.dim])
        return scales.reshape(self.terms, self.dim), variances

    def get_start(self, factor: float, noise: float) -> Array:
        staggered = 2.0 ** jnp.arange(self.terms)[:, None]  # equal terms would stay equal
        return self.pack(factor * self.dim**0.5 * staggered, 1 / self.terms, noise)

    def get_slice(self, name: str) -> slice:
        """The position of a field of `Hyperparameters` in the vector."""
        count = self.terms * self.dim
        slices = {"lengthscales": slice(count), "signal_variance": slice(count, -1)}
        return slices.get(name, NOISE_SLICE)

    def replace(self, vector: Array, name: str, value: Array) -> Array:
        if name == "lengthscales":
            value = jnp.broadcast_to(value, (self.terms, self.dim)).ravel()
        return vector.at[self.get_slice(name)].set(jnp.log(value))

    def shorten(self, vector: Array, lengthscales: Array) -> Array:
        """A start at which the first term has at most `lengthscales` (d,) and explains noise."""
        (scales, variances), noise = self.unpack(vector), jnp.exp(vector[-1])
        return self.pack(scales.at[0].min(lengthscales), variances.at[0].add(noise), noise / 4)

    def get_bounds(self, noise_floor: float) -> tuple[Array, Array]:
        return self.pack(1e-3, 1e-8, noise_floor), self.pack(1e5, 1e5, 10.0)

    def linearize(self, vector: Array, x: Array) -> tuple[Array, Differentiate]:
        """The covariance (n, n) with its noise, and the function that differentiates it."""
        (scales, variances), noise = self.unpack(vector), jnp.exp(vector[-1])
        terms = SquaredExponential(scales, variances).compute_terms(x, x)

        def differentiate(solution: CholeskySolution) -> tuple[Array, Array]:
            distances, total, trace = compute_gradient_sums(terms, x, solution)
            by_scale = (distances / scales**2).ravel()
            gradient = jnp.hstack([by_scale, total + JITTER * variances * trace, noise * trace])

            d, weights = self.dim, solution.weights
            powers = jnp.vstack([x.T**2, x.T, jnp.ones(len(x))]) * weights
            sums = jnp.stack([powers @ term for term in terms])
            by_scale = sums[:, :d] - 2 * x.T * sums[:, d:-1] + x.T**2 * sums[:, -1:]
            by_scale = (by_scale / scales[..., None] ** 2).reshape(-1, len(x))
            by_variance = sums[:, -1] + JITTER * variances[:, None] * weights
            return gradient, jnp.vstack([by_scale, by_variance, noise * weights])

        matrix = add_diagonal(sum(terms[1:], terms[0]), noise + JITTER * variances.sum())
        return matrix, differentiate

    def compute_penalty(self, vector: Array, sparsity: float) -> Array:
        """Minus the log prior, by parameter (p,).

        Each input in use costs about `sparsity` nats for every factor e by which its lengthscale
        is under 30 standard deviations. Very short scales and very large signals cost more.
        """
        log_scales, log_variances = jnp.split(vector[:-1], [self.terms * self.dim])
        in_use = 0.5 * sparsity * jax.nn.softplus(2 * (jnp.log(30.0) - log_scales))
        too_short = 0.5 * jax.nn.softplus(2 * (jnp.log(0.1) - log_scales))
        return jnp.hstack([in_use + too_short, 0.5 * (log_variances / 4) ** 2, 0.0])

    def build_kernel(self, vector: Array, x_mean: Array, x_std: Array, y_std: Array) -> Any:
        """The kernel in the units of the data, from the statistics that standardized it."""
        scales, variances = self.unpack(vector)
        if self.terms == 1:
            scales, variances = scales[0], variances[0]
        return SquaredExponential(scales * x_std, variances * y_std**2)


class Standardized(tinygp.kernels.Kernel):
    """A kernel for standardized data, in the units of the data."""

    kernel: tinygp.kernels.Kernel
    x_mean: Array  # (d,)
    x_std: Array  # (d,)
    variance: Array  # ()

    def evaluate(self, X1: Array, X2: Array) -> Array:
        first, second = (X1 - self.x_mean) / self.x_std, (X2 - self.x_mean) / self.x_std
        return self.variance * self.kernel.evaluate(first, second)


@dataclasses.dataclass(frozen=True)
class AnyKernel:
    """A tinygp kernel: log factors on each of its parameters, then the log of an amplitude."""

    template: tinygp.kernels.Kernel
    amplitude: Any = 1.0  # () a constant factor on the template

    def _build(self, vector: Array) -> Any:
        values, rebuild = ravel_pytree(jax.tree.map(lambda a: jnp.asarray(a, float), self.template))
        return self.amplitude * jnp.exp(vector[-2]) * rebuild(values * jnp.exp(vector[:-2]))

    def _pack(self, factor: float, amplitude: float, noise: float) -> Array:
        count = sum(jnp.size(leaf) for leaf in jax.tree.leaves(self.template))
        return jnp.log(jnp.array([factor] * count + [amplitude, noise]))

    def get_start(self, factor: float, noise: float) -> Array:
        return self._pack(factor, 1.0, noise)

    def get_slice(self, name: str) -> slice:
        return slice(-1) if name == "kernel" else NOISE_SLICE

    def replace(self, vector: Array, name: str, value: Array) -> Array:
        return vector.at[self.get_slice(name)].set(jnp.log(value))

    def shorten(self, vector: Array, lengthscales: Array) -> Array:
        """The template's lengthscales cannot be told from its other parameters, so all shrink."""
        start = self.get_start(1.0, 1.0).at[:-2].set(jnp.log(lengthscales.min()))
        return start.at[-1].set(vector[-1] - jnp.log(4))

    def get_bounds(self, noise_floor: float) -> tuple[Array, Array]:
        return self._pack(1e-4, 1e-8, noise_floor), self._pack(1e4, 1e5, 10.0)

    def linearize(self, vector: Array, x: Array) -> tuple[Array, Differentiate]:
        def compute_covariance(vector: Array) -> Array:
            kernel = self._build(vector)
            return add_diagonal(kernel(x, x), jnp.exp(vector[-1]) + JITTER * kernel(x).max())

        matrix, jvp = jax.linearize(compute_covariance, vector)

        def differentiate(solution: CholeskySolution) -> tuple[Array, Array]:
            by_entry = solution.gradient_rows(0, len(x))

            def differentiate_along(direction: Array) -> tuple[Array, Array]:
                tangent = jvp(direction)
                return jnp.sum(by_entry * tangent), tangent @ solution.weights

            return jax.lax.map(differentiate_along, jnp.eye(len(vector)))

        return matrix, differentiate

    def compute_penalty(self, vector: Array, sparsity: float) -> Array:
        return jnp.append(0.5 * (vector[:-1] / 4) ** 2, 0.0)

    def build_kernel(self, vector: Array, x_mean: Array, x_std: Array, y_std: Array) -> Any:
        return Standardized(self._build(vector), x_mean, x_std, y_std**2)


def with_euclidean_materns(kernel: Any) -> Any:
    """tinygp's Matérn kernels default to the L1 distance, no covariance in several dimensions."""

    def is_matern(node: Any) -> bool:
        return isinstance(node, tinygp.kernels.Matern32 | tinygp.kernels.Matern52)

    def replace_distance(node: Any) -> Any:
        return type(node)(node.scale, tinygp.kernels.L2Distance()) if is_matern(node) else node

    return jax.tree.map(replace_distance, kernel, is_leaf=is_matern)
