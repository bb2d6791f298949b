"""Gaussian-process regression, useful by itself. It imports nothing else of this package."""

from jaxmarl_gp.gp.fitting import FitSettings
from jaxmarl_gp.gp.kernel import SquaredExponential
from jaxmarl_gp.gp.likelihood import Hyperparameters, log_marginal_likelihood
from jaxmarl_gp.gp.moments import Moments, expected_kernel, match_moments
from jaxmarl_gp.gp.posterior import FitStatus, Posterior
from jaxmarl_gp.gp.regression import fit

__all__ = [
    "FitSettings",
    "FitStatus",
    "Hyperparameters",
    "Moments",
    "Posterior",
    "SquaredExponential",
    "expected_kernel",
    "fit",
    "log_marginal_likelihood",
    "match_moments",
]
