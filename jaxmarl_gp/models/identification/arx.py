"""Least-squares ARX models, realized in state space."""

import numpy as np

from jaxmarl_gp.models.identification.series import Series
from jaxmarl_gp.models.identification.state_space import StateSpace, compute_regressors

MIN_VARIANCE = 1e-14  # of a standardized signal; it keeps noise-free covariances invertible


def fit_arx(series: Series, lag_count: int) -> tuple[StateSpace, np.ndarray]:
    """The ARX model with `lag_count` lags of outputs and inputs, and its states (rows, n).

    The latent states are those of the observer canonical form, whitened.
    """
    outputs, inputs, periodic = series.outputs, series.inputs, series.periodic
    rows = series.get_rows(lag_count)
    latent = _compute_latent_states(series, lag_count)
    known = _add_constant(np.delete(outputs, periodic, axis=1))
    latent = latent - known @ _solve_least_squares(known[rows], latent[rows])
    _, scales, axes = np.linalg.svd(latent[rows] / np.sqrt(len(rows)), full_matrices=False)
    is_used = scales**2 > MIN_VARIANCE
    states = np.column_stack([outputs, latent @ axes[is_used].T / scales[is_used]])

    design = _add_constant(compute_regressors(states[rows], inputs[rows], periodic))
    increments = states[rows + 1] - states[rows]
    weights = _solve_least_squares(design, increments)
    residuals = increments - design @ weights
    no_centers = np.zeros((0, design.shape[1] - 1))
    noise = residuals.T @ residuals / len(rows), np.full(outputs.shape[1], MIN_VARIANCE)
    return StateSpace(weights.T, no_centers, no_centers, periodic, *noise), states


def _compute_latent_states(series: Series, lag_count: int) -> np.ndarray:
    """The terms (rows, p (lag_count − 1)) that earlier rows contribute to each next increment."""
    outputs, rows, p = series.outputs, series.get_rows(lag_count), series.outputs.shape[1]
    current = compute_regressors(outputs, series.inputs, series.periodic)
    # Increments replace past outputs, so the regression is invariant to whole revolutions.
    lagged = np.delete(np.roll(current, 1, 0), np.setdiff1d(range(p), series.periodic), axis=1)
    past = np.column_stack([outputs - np.roll(outputs, 1, 0), lagged])
    # Rows that lack predecessors repeat the first increment of their span.
    indices = np.arange(len(outputs))
    starts = series.spans[(np.searchsorted(series.spans[:, 0], indices, "right") - 1).clip(0), 0]
    lags = [past[np.maximum(indices - lag, starts + 1)] for lag in range(lag_count - 1)]
    design = _add_constant(np.column_stack([block[rows] for block in (current, *lags)]))
    coefficients = _solve_least_squares(design, outputs[rows + 1] - outputs[rows])
    gains = coefficients[1 + current.shape[1] :].reshape(len(lags), past.shape[1], p)
    blocks = [sum(map(np.matmul, lags, gains[shift:])) for shift in range(len(lags))]
    return np.column_stack([outputs[:, :0], *blocks])


def _solve_least_squares(regressors: np.ndarray, targets: np.ndarray) -> np.ndarray:
    return np.linalg.lstsq(regressors, targets, rcond=1e-9)[0]


def _add_constant(regressors: np.ndarray) -> np.ndarray:
    return np.column_stack([np.ones(len(regressors)), regressors])
