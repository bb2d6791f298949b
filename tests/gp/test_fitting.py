"""Fits share few shapes, since each shape is a compile."""

import jax
import numpy as np
import pytest
import tinygp
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF, ConstantKernel, WhiteKernel

import jaxmarl_gp as mg


def make_dataset(seed=0, n=30):
    rng = np.random.default_rng(seed)
    x = rng.uniform(-2, 2, (n, 2))
    return x, np.sin(2 * x[:, 0]) + 0.5 * x[:, 1] + 0.05 * rng.normal(size=n)


QUERIES = make_dataset(99)[0]


@pytest.mark.parametrize(
    "data", [make_dataset(), make_dataset(n=300)], ids=["one panel", "two panels"]
)
def test_predictions_match_scikit_learn_and_tinygp(data):
    x, y = data
    gp = mg.gp.fit(x, y)
    scales, signal, noise = gp.hyperparameters
    kernel = ConstantKernel(float(signal)) * RBF(scales)
    reference = GaussianProcessRegressor(kernel, alpha=float(noise + gp.jitter), optimizer=None)
    mean, std = reference.fit(x, y - y.mean()).predict(QUERIES, return_std=True)
    np.testing.assert_allclose(gp.predict(QUERIES), [mean + y.mean(), std**2], atol=1e-8)
    with jax.enable_x64(True):
        converted = gp.to_tinygp().predict(y, QUERIES)
    np.testing.assert_allclose(converted, mean + y.mean(), atol=1e-8)


def test_maximum_likelihood_matches_scikit_learn():
    x, y = make_dataset()
    kernel = ConstantKernel() * RBF([1.0, 1.0]) + WhiteKernel(0.1)
    best = GaussianProcessRegressor(kernel).fit(x, y - y.mean()).log_marginal_likelihood_value_
    gp = mg.gp.fit(x, y, priors=False, noise_floor=0, restarts=0)
    assert gp.status == mg.gp.FitStatus.CONVERGED
    assert gp.log_likelihood > best - 0.02


def test_fit_with_tinygp_kernel():
    x, y = make_dataset()
    gp = mg.gp.fit(x, y, kernel=tinygp.kernels.Matern52(1.0))
    mean, variance = gp.predict(QUERIES)
    assert np.sqrt(np.mean((mean - make_dataset(99)[1]) ** 2)) < 0.3
    with jax.enable_x64(True):
        np.testing.assert_allclose(gp.to_tinygp().predict(y, QUERIES), mean, atol=1e-8)
    assert (variance > 0).all()


def test_repeated_points_without_noise_give_a_finite_fit():
    x = np.repeat(np.linspace(0, 1, 50), 4)
    gp = mg.gp.fit(x, np.sin(6 * x))
    np.testing.assert_allclose(gp.predict([0.33])[0], np.sin(1.98), atol=1e-3)
    np.testing.assert_allclose(gp.noise_variance, 1e-6 * np.sin(6 * x).var(), rtol=1e-6)
    assert gp.jitter > 0
    at_rest = mg.gp.fit(np.full(200, np.pi), np.zeros(200), mask=np.arange(200) < 180)
    assert np.isfinite(at_rest.predict([0.0])).all()


def test_fit_selects_relevant_input_among_seventeen():
    x = np.random.default_rng(0).normal(size=(30, 17))
    gp = mg.gp.fit(x, 3 * x[:, 5] + 1e4)
    effect = np.abs(gp.predict(np.eye(17))[0] - 1e4)
    np.testing.assert_allclose(effect, 3 * np.eye(17)[5], atol=0.02)


def test_one_row_and_equal_targets_predict_the_constant():
    x, y = make_dataset()
    np.testing.assert_allclose(mg.gp.fit(x[:1], [7.0]).predict(QUERIES)[0], 7.0)
    np.testing.assert_allclose(mg.gp.fit(x, 0 * y + 7).predict(QUERIES)[0], 7.0)


def test_constant_input_does_not_reduce_variance_elsewhere():
    x, y = make_dataset()
    x[:, 1] = 4.0
    _, (at_constant, elsewhere) = mg.gp.fit(x, y).predict([[0.3, 4.0], [0.3, 9.0]])
    assert elsewhere >= at_constant


def test_predictions_are_invariant_to_units():
    x, y = make_dataset()
    mean, variance = mg.gp.fit(x, y).predict(QUERIES)
    scale, shift = np.array([1e-6, 1e6]), np.array([0, 1.7e9])
    scaled = mg.gp.fit(x * scale + shift, y * 1e9).predict(QUERIES * scale + shift)
    np.testing.assert_allclose(scaled[0] / 1e9, mean, atol=1e-6)
    np.testing.assert_allclose(scaled[1] / 1e18, variance, rtol=1e-4)


@pytest.mark.parametrize("count", [4, 64])
def test_batched_fit_matches_single_fit_despite_failed_member(x64, count):
    x, y = map(np.stack, zip(*map(make_dataset, range(count)), strict=True))
    y[1, 3] = np.inf
    batch = jax.vmap(mg.gp.fit)(x, y)
    first = jax.tree.map(lambda leaf: leaf[0], batch)
    np.testing.assert_allclose(
        first.predict(QUERIES), mg.gp.fit(x[0], y[0]).predict(QUERIES), atol=1e-6
    )
    assert list(np.flatnonzero(batch.status == mg.gp.FitStatus.FAILED)) == [1]


def test_masked_rows_may_hold_nan():
    x, y = make_dataset()
    mask = np.arange(30) >= 10
    masked = mg.gp.fit(np.where(mask[:, None], x, np.nan), np.where(mask, y, np.nan), mask=mask)
    np.testing.assert_allclose(
        masked.predict(QUERIES), mg.gp.fit(x[10:], y[10:]).predict(QUERIES), atol=1e-6
    )


def test_the_gradient_at_a_training_point_equals_finite_differences(x64):
    x, y = make_dataset()
    gp, step = mg.gp.fit(x, y), np.array([1e-5, 0])
    gradients = jax.jacobian(gp.predict)(x[0])
    differences = np.subtract(gp.predict(x[0] + step), gp.predict(x[0] - step)) / 2e-5
    np.testing.assert_allclose(np.array(gradients)[:, 0], differences, atol=1e-6)


def test_inducing_points_learn_from_all_rows():
    x, y = make_dataset(n=5000)
    truth = np.sin(2 * QUERIES[:, 0]) + 0.5 * QUERIES[:, 1]
    gp = mg.gp.fit(x, y, exact_limit=64)
    mean, variance = gp.predict(QUERIES)
    assert not gp.exact
    assert np.sqrt(np.mean((mean - truth) ** 2)) < 0.008  # 64 rows alone leave about 0.02
    assert np.mean(np.abs(mean - truth) < 2 * np.sqrt(variance)) > 0.8


def test_column_vector_targets_are_accepted():
    x, y = make_dataset()
    np.testing.assert_array_equal(mg.gp.fit(x, y[:, None]).weights, mg.gp.fit(x, y).weights)


@pytest.mark.parametrize(
    ("x", "y", "settings", "message"),
    [
        (np.ones((3, 2)), np.ones((1, 3)), {}, r"\(1, 3\)"),
        (np.ones((0, 2)), np.ones(0), {}, r"\(0, 2\)"),
        ([[1, 2], [3, np.nan]], [1, 2], {}, "column 1 is not finite in row 1"),
        (np.ones((3, 2)), np.ones(3), {"restarts": 9}, "restarts"),
        (np.ones((3, 2)), np.ones(3), {"lengthscales": [1, 2, 3]}, r"lengthscales .* got \(3,\)"),
        (np.ones((3, 2)), np.ones(3), {"signal_variance": 0}, "signal_variance .* positive"),
        (np.ones((3, 2)), np.ones(3), {"mean": np.nan}, "mean must be finite"),
        (np.ones((3, 2)), np.ones(3), {"fixed": "noise_variance"}, "needs the values"),
        (np.ones((3, 2)), np.ones(3), {"fixed": True}, "needs the values"),
        (np.ones(3), np.ones(3), {"kernel": tinygp.kernels.Exp(), "lengthscales": 1}, "default"),
    ],
)
def test_invalid_input_raises_value_error(x, y, settings, message):
    with pytest.raises(ValueError, match=message):
        mg.gp.fit(x, y, **settings)
