import jax
import numpy as np
import pytest

import jaxmarl_gp as mg
from jaxmarl_gp.gp.fitting import condition
from jaxmarl_gp.gp.moments import match_semiparametric_moments, match_sine_moments
from jaxmarl_gp.gp.semiparametric import ProductBasis, SemiparametricPosterior

pytestmark = pytest.mark.usefixtures("x64")
match_moments = jax.jit(mg.gp.match_moments)
MEAN, COVARIANCE = np.array([0.3, -0.4]), np.array([[0.2, 0.1], [0.1, 0.3]])


def build_quadrature(mean, covariance):
    """Gauss-Hermite points and weights for a Gaussian in two dimensions."""
    nodes, weights = np.polynomial.hermite_e.hermegauss(40)
    grid = np.stack(np.meshgrid(nodes, nodes), -1).reshape(-1, 2)
    return mean + grid @ np.linalg.cholesky(covariance).T, np.outer(weights, weights).ravel() / (
        2 * np.pi
    )


@jax.jit
def condition_outputs(x, targets, scales, noise):
    def condition_output(y, scales):
        kernel = mg.gp.SquaredExponential(scales, 1.0)
        return condition(kernel, 0.0, noise, x, y, np.ones(len(x), bool))

    return jax.vmap(condition_output)(targets, scales)


@pytest.fixture
def outputs():
    x = np.random.default_rng(0).normal(size=(20, 2))
    targets = np.stack([np.sin(x[:, 0]) * x[:, 1], np.cos(x.sum(1))])
    return condition_outputs(x, targets, np.array([[0.8, 1.5], [1.2, 0.9]]), 0.01)


def assert_matches(moments, points, weights, values, extra_variance=0.0):
    mean = weights @ values
    weighted = (values - mean).T * weights
    covariance = weighted @ (values - mean) + extra_variance * np.eye(len(mean))
    np.testing.assert_allclose(moments.mean, mean, atol=1e-9)
    np.testing.assert_allclose(moments.covariance, covariance, atol=1e-8)
    np.testing.assert_allclose(
        COVARIANCE @ moments.slope, (weighted @ (points - MEAN)).T, atol=1e-8
    )


def test_moments_of_gps_equal_quadrature(outputs):
    points, weights = build_quadrature(MEAN, COVARIANCE)
    means, variances = jax.jit(jax.vmap(lambda gp: gp.mean_and_variance(points)))(outputs)
    moments = match_moments(outputs, MEAN, COVARIANCE)
    assert_matches(moments, points, weights, np.array(means).T, np.array(variances) @ weights)


def test_moments_of_semiparametric_gps_equal_quadrature(outputs):
    rng, size = np.random.default_rng(1), 5 + 1 + outputs.inputs.shape[1]
    basis = ProductBasis(*rng.normal(size=(2, 3, 2)))
    gps = SemiparametricPosterior(
        kernel=outputs.kernel,
        inducing=outputs.inputs,
        basis_mean=rng.normal(size=(2, 5)),
        prior_mean=rng.normal(size=2),
        weights=rng.normal(size=(2, size)),
        noise_variance=np.ones(2),
        inducing_root=jax.vmap(lambda gp: gp.restore_root().root)(outputs),
        weight_root=0.1 * rng.normal(size=(2, size, size)),
    )
    points, weights = build_quadrature(MEAN, COVARIANCE)
    means, variances = jax.jit(jax.vmap(lambda gp: gp.predict(points, basis(points))))(gps)
    moments = jax.jit(match_semiparametric_moments)(gps, basis, MEAN, COVARIANCE)
    assert_matches(moments, points, weights, np.array(means).T, np.array(variances) @ weights)


def test_moments_of_sines_and_cosines_equal_quadrature():
    points, weights = build_quadrature(MEAN, COVARIANCE)
    a, b = points.T
    features = np.array([0, 0, 1, 1]), np.array([1, 1, 0, 1], bool), np.array([np.pi / 2, 0, 0, 0])
    moments = jax.jit(match_sine_moments)(MEAN, COVARIANCE, *features)
    assert_matches(moments, points, weights, np.c_[np.cos(a), np.sin(a), b, np.sin(b)])


def test_small_variance_has_no_cancellation_error():
    x = np.linspace(-3, 3, 100)[:, None]
    gp = condition_outputs(x, np.sin(x).T, np.array([[1.5]]), 1e-4)
    moments = match_moments(gp, np.array([0.3]), np.array([[1e-6]]))
    np.testing.assert_allclose(moments.covariance[0, 0], 7.904e-6, rtol=0.01)


def test_the_expected_kernel_equals_monte_carlo_across_the_wrap():
    mean, variance, scales = np.array([[3.0, 0.5]]), np.array([[0.1, 0.3]]), np.array([0.6, 1.0])
    centers = np.array([[-3.0, 0.0], [2.5, 1.0]])
    offsets = np.random.default_rng(0).normal(mean, variance**0.5, (200_000, 1, 2)) - centers
    offsets[..., 0] = np.angle(np.exp(1j * offsets[..., 0]))
    table = mg.gp.expected_kernel(mean, variance, centers, scales, np.array([True, False]))
    np.testing.assert_allclose(
        table[0], np.exp(-0.5 * ((offsets / scales) ** 2).sum(2)).mean(0), 0.01
    )
