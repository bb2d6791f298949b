"""Free runs of several `StateSpace` models, combined into one forecast with a calibrated band."""

from collections.abc import Sequence

import numpy as np
import scipy.stats

from jaxmarl_gp.models.identification.state_space import StateSpace

HORIZON_KNOTS = 4.0 ** np.arange(6)  # steps ahead at which the variance is calibrated
MIN_ERRORS_PER_KNOT = 20
TRIMMED_FRACTION = 0.25  # of the members at each end, so that a diverging one has no effect


def run_member(model: StateSpace, outputs: np.ndarray, inputs: np.ndarray) -> np.ndarray:
    """The outputs (t − k, b, p) that follow outputs (k, b, p), given all inputs (t, b, m)."""
    state = model.filter(outputs, inputs)[0]
    return model.simulate(state, inputs[len(outputs) - 1 :])[1:, :, : model.output_dim]


def run_ensemble(
    members: Sequence[StateSpace], outputs: np.ndarray, inputs: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """`run_member` for all members.

    Returns:
        The trimmed mean (t − k, b, p), the median member's propagated covariance (t − k, b, p, p),
        and the variance (t − k, b, p) between members, from their interquartile range.
    """
    means, covariances, future = [], [], inputs[len(outputs) - 1 :]
    for model in members:
        state, covariance, _ = model.filter(outputs, inputs)
        states = model.simulate(state, future)
        means.append(states[1:, :, : model.output_dim])
        covariances.append(model.propagate_covariance(covariance, states, future)[1:])
    stacked = np.stack(covariances)
    median = np.argsort(np.trace(stacked, axis1=-2, axis2=-1), axis=0)[len(members) // 2]
    return (
        scipy.stats.trim_mean(means, TRIMMED_FRACTION, axis=0),
        np.take_along_axis(stacked, median[None, ..., None, None], axis=0)[0],
        scipy.stats.iqr(means, axis=0, scale="normal") ** 2,
    )


def fit_variance_factors(horizons: np.ndarray, squared_scores: np.ndarray) -> np.ndarray:
    """Factors (knots, p) on the variance with which 95% of held-out errors lie within ±1.96 sd.

    Args:
        horizons: The steps ahead (k,) of each held-out prediction.
        squared_scores: Its squared error over its propagated variance (k, p).
    """
    factors = []
    for knot in HORIZON_KNOTS:
        distances = np.abs(np.log(horizons / knot))
        radius = max(np.log(2), np.sort(distances)[:MIN_ERRORS_PER_KNOT][-1])
        factors.append(np.quantile(squared_scores[distances <= radius], 0.95, axis=0) / 1.96**2)
    return np.array(factors)


def interpolate_factors(factors: np.ndarray, step_count: int) -> np.ndarray:
    """The factors (step_count, p) for 1 to `step_count` steps ahead."""
    steps, knots = np.log(np.arange(1, step_count + 1)), np.log(HORIZON_KNOTS)
    return np.column_stack([np.interp(steps, knots, column) for column in factors.T])
