import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF, ConstantKernel, WhiteKernel

import jaxmarl_gp as mg

likelihood = jax.jit(jax.value_and_grad(mg.gp.log_marginal_likelihood, (0, 1, 2)))


def problem(n, d=3, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(n, d))
    hyper = mg.gp.Hyperparameters(rng.uniform(0.5, 2, d), 1.3, 0.05)
    return hyper, x, np.sin(x).sum(1) + 0.1 * rng.normal(size=n)


@pytest.mark.parametrize("n", [1, 40, 150])
def test_value_and_gradient_equal_scikit_learns(x64, n):
    hyper, x, y = problem(n)
    kernel = ConstantKernel(1.3) * RBF(hyper.lengthscales) + WhiteKernel(0.05)
    peer = GaussianProcessRegressor(kernel, alpha=0, optimizer=None).fit(x, y)
    expected, by_logarithm = peer.log_marginal_likelihood(kernel.theta, eval_gradient=True)
    value, ((scales, signal, noise), _, _) = likelihood(hyper, x, y)
    gradient = np.hstack([1.3 * signal, hyper.lengthscales * scales, 0.05 * noise])
    np.testing.assert_allclose(value, expected, rtol=1e-10)
    np.testing.assert_allclose(gradient, by_logarithm, rtol=1e-7, atol=1e-9)


def test_gradients_in_the_data_equal_finite_differences(x64):
    hyper, x, y = problem(40)
    dx, dy = 1e-6 * np.cos(x), 1e-6 * np.cos(y)
    _, (_, by_x, by_y) = likelihood(hyper, x, y)
    change = likelihood(hyper, x + dx, y + dy)[0] - likelihood(hyper, x - dx, y - dy)[0]
    np.testing.assert_allclose(2 * (np.sum(by_x * dx) + by_y @ dy), change, rtol=1e-5)


def test_padding_with_nan_changes_neither_value_nor_gradient(x64):
    hyper, x, y = problem(40)
    rows = np.random.default_rng(0).permutation(50)
    padded = np.r_[x, np.full((10, 3), np.nan)][rows], np.r_[y, np.full(10, np.nan)][rows]
    value, (by_hyper, by_x, _) = likelihood(hyper, *padded, rows < 40)
    expected, (expected_by_hyper, _, _) = likelihood(hyper, x, y)
    np.testing.assert_allclose(value, expected, rtol=1e-10)
    np.testing.assert_allclose(np.hstack(by_hyper), np.hstack(expected_by_hyper), rtol=1e-8)
    assert np.isfinite(by_x).all()


def test_it_can_be_batched(x64):
    problems = [problem(40, seed=seed) for seed in range(3)]
    stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *problems)
    together = jax.jit(jax.vmap(mg.gp.log_marginal_likelihood))(*stacked)
    np.testing.assert_allclose(together, [likelihood(*one)[0] for one in problems], rtol=1e-10)


def test_float32_is_rejected():
    hyper, x, y = problem(5)
    with pytest.raises(TypeError, match="float64"):
        mg.gp.log_marginal_likelihood(hyper, jnp.float32(x), jnp.float32(y))
