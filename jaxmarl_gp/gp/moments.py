"""Closed-form moments of squared-exponential GPs at Gaussian inputs."""

from collections.abc import Callable
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmarl_gp.gp.linalg import compute_inverse_cholesky, require_float64
from jaxmarl_gp.gp.posterior import Posterior
from jaxmarl_gp.gp.semiparametric import ProductBasis, SemiparametricPosterior


class Moments(NamedTuple):
    """Outputs (e,) of a function of a Gaussian input (d,)."""

    mean: Array  # (e,)
    covariance: Array  # (e, e)
    slope: Array  # (d, e) the expected Jacobian; Cov(input, output) = input covariance @ slope


def expected_kernel(
    mean: Array, variance: Array, centers: Array, lengthscales: Array, periodic: Array
) -> Array:
    """E[k(s, center)] for s ~ N(mean, diag variance) and a kernel of unit height.

    Times a GP's weights it is the integral in eq. 4.

    Args:
        mean: Means (p, d).
        variance: Variances (p, d).
        centers: Support points (m, d).
        lengthscales: (d,); infinite for a dimension that does not count.
        periodic: Which dimensions (d,) are angles. Only the nearest revolution counts, with an
            error of at most exp(−π² / 2(ℓ² + variance)).

    Returns:
        A table (p, m).
    """
    require_float64(mean, variance, centers)
    chex.assert_shape([mean, variance, centers], (None, len(lengthscales)))
    precision = 1 / (lengthscales**2 + variance)
    exponent = jnp.log1p(variance / lengthscales**2).sum(1, keepdims=True)
    period = jnp.where(periodic, 2 * jnp.pi, 0.0)
    for d in range(mean.shape[1]):  # unrolled, this fuses into one pass over the table
        offset = mean[:, d, None] - centers[:, d]
        offset -= period[d] * lax.round(offset * (0.5 / jnp.pi), lax.RoundingMethod.TO_NEAREST_EVEN)
        exponent += precision[:, d, None] * offset**2
    return jnp.exp(-0.5 * exponent)


def match_moments(outputs: Posterior, mean: Array, covariance: Array) -> Moments:
    """The exact moments of independent GPs at an input N(mean (d,), covariance (d, d)).

    The variances are those of the latent functions, without noise.

    Args:
        outputs: Posteriors with one squared-exponential term, stacked on a leading axis (e,).
            For repeated calls, apply `restore_root` to each first, or every call factorizes it.
        mean: The input's mean.
        covariance: The input's covariance, which may be singular.
    """

    def compute_expected_variance(gp: Posterior, kernels: Moments) -> Array:
        return gp.kernel.variance - _compute_expected_square(kernels, gp.restore_root().root)

    moments = _match_kernel_sums(
        outputs, outputs.inputs, outputs.weights, mean, covariance, compute_expected_variance
    )
    return moments._replace(mean=outputs.prior_mean + moments.mean)


def match_semiparametric_moments(
    outputs: SemiparametricPosterior, basis: ProductBasis, mean: Array, covariance: Array
) -> Moments:
    """As `match_moments`, for stacked GPs whose basis has their inputs and products of them."""
    (first, second), d = basis, len(mean)

    def compute_cross(matrix: Array) -> Array:
        return first @ matrix @ second.T

    jacobian, cross = jax.jacfwd(basis.__call__)(mean), compute_cross(covariance)
    basis_mean = basis(mean).at[d:].add(jnp.diag(cross))
    isserlis = (first @ covariance @ first.T) * (second @ covariance @ second.T) + cross * cross.T
    basis_covariance = (jacobian @ covariance @ jacobian.T).at[d:, d:].add(isserlis)

    def compute_kernel_cross(gp: SemiparametricPosterior) -> Array:
        """Cov(basis, kernels) (b, m). Each kernel tilts the input to another Gaussian."""
        precision = gp.kernel.lengthscales**-2
        _, q, _ = _expect_kernels(gp.kernel, gp.inducing, mean, covariance)
        tilted = _tilt(covariance, precision)[0]
        tilted_means = basis(mean + (gp.inducing - mean) * precision @ tilted)
        return q * (tilted_means.at[:, d:].add(jnp.diag(compute_cross(tilted))) - basis_mean).T

    def compute_expected_variance(gp: SemiparametricPosterior, kernels: Moments) -> Array:
        mixed = jnp.pad(compute_kernel_cross(gp), ((0, 1), (0, 0)))
        joint = jnp.block(
            [[jnp.pad(basis_covariance, (0, 1)), mixed], [mixed.T, kernels.covariance]]
        )
        features = Moments(
            jnp.hstack([basis_mean - gp.basis_mean, 1.0, kernels.mean]), joint, mixed
        )
        residual = gp.kernel.variance - _compute_expected_square(kernels, gp.inducing_root)
        return jnp.maximum(residual, 0.0) + _compute_expected_square(features, gp.weight_root)

    linear, constant, weights = jnp.split(outputs.weights, [b := len(basis_mean), b + 1], axis=1)
    moments = _match_kernel_sums(
        outputs, outputs.inducing, weights, mean, covariance, compute_expected_variance
    )
    offset = (
        outputs.prior_mean + constant[:, 0] + jnp.sum(linear * (basis_mean - outputs.basis_mean), 1)
    )
    mixed = jnp.einsum("ebm,em->be", jax.vmap(compute_kernel_cross)(outputs), weights)
    mixed = linear @ (mixed + basis_covariance @ linear.T / 2)
    return Moments(
        moments.mean + offset,
        moments.covariance + mixed + mixed.T,
        moments.slope + (linear @ jacobian).T,
    )


def _compute_expected_square(features: Moments, root: Array) -> Array:
    """E‖ψ root‖² for random features ψ."""
    return jnp.sum((features.mean @ root) ** 2) + jnp.sum(features.covariance @ root * root)


def _tilt(covariance: Array, precision: Array) -> tuple[Array, Array]:
    """(Σ⁻¹ + P)⁻¹ and ½ log |I + ΣP| for a diagonal P (d,), also where Σ is singular."""
    scaled = covariance * jnp.sqrt(precision)[:, None]
    root = compute_inverse_cholesky(jnp.eye(len(precision)) + scaled * jnp.sqrt(precision))
    whitened = scaled.T @ root
    return covariance - whitened @ whitened.T, -jnp.log(jnp.diag(root)).sum()


def _expect_kernels(kernel: Any, inputs: Array, mean: Array, covariance: Array) -> tuple:
    """Intermediate terms, then E[k] (n,) and E[∇k] (d, n) of the kernels at inputs (n, d)."""
    precision, offsets = kernel.lengthscales**-2, inputs - mean
    scaled = offsets * precision
    tilted, log_volume = _tilt(covariance, precision)
    gain = 0.5 * jnp.sum(scaled @ tilted * scaled, 1) - log_volume
    log_q = jnp.log(kernel.variance) - 0.5 * jnp.sum(offsets * scaled, 1) + gain
    gradients = jnp.exp(log_q) * (scaled - scaled @ tilted * precision).T
    return (precision, scaled, gain, log_q), jnp.exp(log_q), gradients


def _match_kernel_sums(
    outputs: Any,
    inputs: Array,
    weights: Array,
    mean: Array,
    covariance: Array,
    compute_expected_variance: Callable[[Any, Moments], Array],
) -> Moments:
    """The moments of Σ weights (e, n) · k(x, inputs (e, n, d)), plus each GP's own variance."""
    require_float64(mean, covariance)
    chex.assert_shape(covariance, mean.shape * 2)

    def compute_kernel_covariance(first: tuple, second: tuple) -> Array:
        """Cov(k_a(x, x_i), k_b(x, x_j)), without subtracting two nearly equal numbers."""
        (precision_a, a, gain_a, log_qa), (precision_b, b, gain_b, log_qb) = first, second
        tilted, log_volume = _tilt(covariance, precision_a + precision_b)
        own_a = 0.5 * jnp.sum(a @ tilted * a, 1) - gain_a - log_volume
        own_b = 0.5 * jnp.sum(b @ tilted * b, 1) - gain_b
        excess = a @ tilted @ b.T + own_a[:, None] + own_b
        # q_a q_b (exp(excess) − 1), arranged so that no factor overflows.
        larger = jnp.exp(log_qa[:, None] + log_qb + jnp.where(excess > 0, excess, 0.0))
        below = jnp.expm1(jnp.where(excess > 0, -excess, excess))
        return larger * jnp.where(excess > 0, -below, below)

    terms, q, gradients = jax.vmap(_expect_kernels, (0, 0, None, None))(
        outputs.kernel, inputs, mean, covariance
    )

    def compute_entry(pair: Array) -> Array:
        (gp, first), (_, second) = (
            jax.tree.map(lambda leaf, i=i: leaf[i], (outputs, terms)) for i in pair
        )
        kernels = Moments(q[pair[0]], compute_kernel_covariance(first, second), gradients[pair[0]])
        is_diagonal = pair[0] == pair[1]
        own = lax.cond(is_diagonal, lambda: compute_expected_variance(gp, kernels), lambda: 0.0)
        return (
            jnp.asarray(weights)[pair[0]] @ kernels.covariance @ jnp.asarray(weights)[pair[1]] + own
        )

    rows, columns = jnp.triu_indices(len(weights))
    entries = lax.map(compute_entry, jnp.column_stack([rows, columns]))
    joint = jnp.zeros((len(weights),) * 2).at[rows, columns].set(entries)
    slope = jnp.einsum("edn,en->de", gradients, weights)
    return Moments(jnp.sum(weights * q, 1), joint.at[columns, rows].set(entries), slope)


def match_sine_moments(
    mean: Array, covariance: Array, source: Array, is_sine: Array, phase: Array
) -> Moments:
    """The exact moments of features that are either x[source] or sin(x[source] + phase).

    Args:
        mean: The mean (d,) of the Gaussian x.
        covariance: Its covariance (d, d).
        source: The dimension (e,) of x behind each feature.
        is_sine: Which features (e,) are sines.
        phase: Their phases (e,); π/2 makes a cosine.
    """
    angle, joint = mean[source] + phase, covariance[source][:, source]
    damping = -0.5 * jnp.diag(joint)
    slope = jnp.where(is_sine, jnp.exp(damping) * jnp.cos(angle), 1.0)
    both = is_sine[:, None] & is_sine
    shared, damped = jnp.where(both, joint, 0.0), damping[:, None] + damping
    sines = 0.5 * (
        (jnp.exp(damped + shared) - jnp.exp(damped)) * jnp.cos(angle[:, None] - angle)
        - (jnp.exp(damped - shared) - jnp.exp(damped)) * jnp.cos(angle[:, None] + angle)
    )
    return Moments(
        jnp.where(is_sine, jnp.exp(damping) * jnp.sin(angle), mean[source]),
        jnp.where(both, sines, slope[:, None] * joint * slope),
        jax.nn.one_hot(source, len(mean), axis=0) * slope,
    )
