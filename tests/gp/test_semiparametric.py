import jax
import numpy as np
import pytest

import jaxmarl_gp as mg
from jaxmarl_gp.gp.mean_function import MeanFunction
from jaxmarl_gp.gp.semiparametric import BLOCK_ROWS, Dataset, Regressor

pytestmark = pytest.mark.usefixtures("x64")
REGRESSOR = Regressor(2, np.eye(2), inducing_count=32, settings=mg.gp.FitSettings())
search, condition = jax.jit(REGRESSOR.search), jax.jit(REGRESSOR.condition)
predict = jax.jit(lambda gp, x: gp.predict(x, x))
INPUTS = np.random.default_rng(1).uniform(-3, 3, (40, 2))


def compute_target(x):
    return 5 + 2 * x[:, 0] - 0.5 * x[:, 1] + np.sin(2 * x[:, 1])


def build_dataset(row_count, size=BLOCK_ROWS):
    """The same first rows for any size. The masked rows hold other large values."""
    samples = np.random.default_rng(0).uniform(-2, 2, (size, 3))
    mask = np.arange(size) < row_count
    x = np.where(mask[:, None], samples[:, :2], size * samples[:, :2])
    return Dataset(x, x, compute_target(x) + 0.05 * samples[:, 2], mask)


def predict_dense(estimate, gp, data):
    """Eqs. 8 and 9 at INPUTS, for a linear, a constant and a squared-exponential term."""
    x, y = data.x[data.mask], data.y[data.mask]
    y_variance = y.var() * float(estimate.variance_scale)
    weight_variances = y_variance * np.exp(np.array(estimate.vector)[:2]) / x.var(0)
    lengthscales, variance = np.ravel(gp.kernel.lengthscales), np.array(gp.kernel.variance).sum()

    def compute_kernel(a, b):
        linear = (a - x.mean(0)) * weight_variances @ (b - x.mean(0)).T
        squares = (((a[:, None] - b) / lengthscales) ** 2).sum(2)
        return linear + y_variance + variance * np.exp(-squares / 2)

    cross = compute_kernel(x, INPUTS)
    gain = np.linalg.solve(compute_kernel(x, x) + float(gp.noise_variance) * np.eye(len(x)), cross)
    prior_variance = compute_kernel(INPUTS, INPUTS).diagonal()
    return y.mean() + (y - y.mean()) @ gain, prior_variance - (gain * cross).sum(0)


@pytest.mark.parametrize(("row_count", "tolerance"), [(12, 1e-4), (32, 1e-4), (128, 0.02)])
def test_posterior_equals_dense_gp_up_to_the_inducing_count_and_approximates_it_beyond(
    row_count, tolerance
):
    data = build_dataset(row_count)
    estimate = search(data)[0]
    gp = condition(estimate, data)
    mean, variance = predict(gp, INPUTS)
    expected_mean, expected_variance = predict_dense(estimate, gp, data)
    np.testing.assert_allclose(mean, expected_mean, atol=tolerance)
    np.testing.assert_allclose(np.sqrt(variance), np.sqrt(expected_variance), atol=tolerance)


def test_padding_does_not_change_the_posterior():
    exact, padded = build_dataset(BLOCK_ROWS), build_dataset(BLOCK_ROWS, 2 * BLOCK_ROWS)
    estimate = search(exact)[0]
    predictions = [predict(condition(estimate, data), INPUTS) for data in (exact, padded)]
    np.testing.assert_allclose(*predictions, atol=1e-6)


def test_masked_rows_do_not_change_the_search():
    data = build_dataset(32)
    zeroed = Dataset(*((column.T * data.mask).T for column in data))
    np.testing.assert_allclose(search(data)[0].vector, search(zeroed)[0].vector, atol=1e-6)


def test_linear_part_extrapolates():
    data, x = build_dataset(64), INPUTS * [10, 0.5]
    mean = predict(condition(search(data)[0], data), x)[0]
    np.testing.assert_allclose(mean, compute_target(x), atol=0.5)


def test_mean_function_has_the_value_and_gradient_of_the_posterior_mean():
    data = build_dataset(32)
    gp = condition(search(data)[0], data)

    @jax.jit
    @jax.vmap
    def evaluate_both(x):
        function = MeanFunction.from_posteriors(jax.tree.map(lambda leaf: leaf[None], gp))
        means = lambda x: function(x, x)[0], lambda x: gp.predict(x[None], x[None])[0][0]
        return [jax.value_and_grad(mean)(x) for mean in means]

    for actual, expected in zip(*evaluate_both(INPUTS), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-6)
