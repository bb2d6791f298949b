"""Multimodal likelihoods, initial values and fixed hyperparameters."""

import numpy as np
import pytest
import tinygp
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF, ConstantKernel, Matern, WhiteKernel
from statsmodels.datasets import co2

import jaxmarl_gp as mg


def make_noisy_sine(seed):
    rng = np.random.RandomState(seed)
    x = rng.uniform(0, 5, (20, 1))
    return x, 0.5 * np.sin(3 * x[:, 0]) + rng.normal(0, 0.5, 20)


def test_mauna_loa_seasons_are_not_fitted_as_noise():
    monthly = co2.load_pandas().data.co2.resample("MS").mean().dropna()
    gp = mg.gp.fit(monthly.index.year + monthly.index.month / 12, monthly.to_numpy())
    assert len(monthly) == 521 and gp.log_likelihood >= -712


@pytest.mark.parametrize("seed", range(6))
def test_short_lengthscale_is_found_under_a_trend(seed):
    rng = np.random.default_rng(seed)
    x, cycle_count = rng.uniform(0, 1, (300, 2)), rng.uniform(15, 30)
    trend = 30 * x[:, 0] ** 2 + 3 * (seed % 2) * x[:, 1]
    y = trend + np.sin(2 * np.pi * cycle_count * x[:, 0]) + 0.1 * rng.normal(size=300)
    assert mg.gp.fit(x, y).noise_variance < 0.02  # the truth is 0.01, and the cycles add 0.5


def test_white_noise_is_fitted_as_noise():
    rng = np.random.default_rng(0)
    assert mg.gp.fit(rng.uniform(size=(300, 2)), rng.normal(size=300)).noise_variance > 0.8


def test_more_restarts_never_lower_the_likelihood():
    assert mg.gp.fit(*make_noisy_sine(0), restarts=3).log_likelihood > -21.75
    for x, y in map(make_noisy_sine, range(40)):
        assert mg.gp.fit(x, y, restarts=3).log_likelihood >= mg.gp.fit(x, y).log_likelihood - 1e-6


@pytest.mark.parametrize(
    ("options", "correlation"),
    [
        ({"lengthscales": 0.7, "signal_variance": 2.0}, RBF(0.7)),
        ({"kernel": 2.0 * tinygp.kernels.Matern32(0.7), "standardize": False}, Matern(0.7)),
    ],
)
def test_fixed_hyperparameters_and_zero_mean_match_scikit_learn(options, correlation):
    x, y = make_noisy_sine(1)
    gp = mg.gp.fit(x, y + 3, mean=0, noise_variance=0.1, fixed=True, **options)
    reference = GaussianProcessRegressor(2.0 * correlation, alpha=0.1, optimizer=None).fit(x, y + 3)
    mean, std = reference.predict(x + 1, return_std=True)
    np.testing.assert_allclose(gp.predict(x + 1), [mean, std**2], atol=1e-7)
    np.testing.assert_allclose(gp.log_likelihood, reference.log_marginal_likelihood(), atol=1e-6)
    assert gp.status == mg.gp.FitStatus.CONVERGED


def test_fixed_zero_noise_interpolates_while_the_kernel_is_fitted():
    x = np.linspace(0, 10, 6)
    gp = mg.gp.fit(x, x * np.sin(x), noise_variance=0, fixed="noise_variance")
    reference = GaussianProcessRegressor(ConstantKernel(10) * RBF())
    reference.fit(x[:, None], x * np.sin(x) - gp.prior_mean)
    np.testing.assert_allclose(gp.predict(x)[0], x * np.sin(x), atol=1e-6)
    assert gp.noise_variance == 0 and gp.log_likelihood > reference.log_marginal_likelihood() - 0.5


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize(("lengthscale", "noise"), [(10.0, 1.0), (0.5, 0.2)])
def test_initial_values_select_the_same_local_optimum_as_scikit_learn(lengthscale, noise):
    x, y = make_noisy_sine(0)
    reference = GaussianProcessRegressor(1.0 * RBF(lengthscale) + WhiteKernel(noise)).fit(x, y)
    initial = {"lengthscales": lengthscale, "signal_variance": 1.0, "noise_variance": noise}
    gp = mg.gp.fit(x, y, mean=0, priors=False, restarts=0, tolerance=1e-4, **initial)
    np.testing.assert_allclose(gp.log_likelihood, reference.log_marginal_likelihood(), atol=0.01)
