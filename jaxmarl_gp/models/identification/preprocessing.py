"""From transitions in the user's units to standardized series."""

from typing import NamedTuple

import numpy as np

from jaxmarl_gp.models.identification.series import Series
from jaxmarl_gp.types import Spec, Transitions

MAX_LINEAR_ANGLE_RANGE = 1.5 * np.pi  # an angle with a larger range enters as sine and cosine


class Scaling(NamedTuple):
    """The affine maps to standardized signals. Inputs are actions, then exogenous columns."""

    output_mean: np.ndarray  # (p,)
    output_std: np.ndarray  # (p,) 1 for periodic outputs
    input_mean: np.ndarray  # (m,)
    input_std: np.ndarray  # (m,)
    input_low: np.ndarray  # (m,) the logged minimum, standardized
    input_high: np.ndarray  # (m,) the logged maximum, standardized


def get_output_columns(spec: Spec) -> np.ndarray:
    """The observation dimensions (p,) that the system produces."""
    return np.setdiff1d(np.arange(spec.state_dim), spec.exogenous).astype(int)


def get_angle_mask(spec: Spec) -> np.ndarray:
    """Which outputs (p,) are angles."""
    return np.isin(get_output_columns(spec), spec.angles)


def wrap_angles(values: np.ndarray, is_angle: np.ndarray) -> np.ndarray:
    """`values` (..., p) with the columns of `is_angle` (p,) in [−π, π)."""
    return np.where(is_angle, (values + np.pi) % (2 * np.pi) - np.pi, values)


def join_transitions(data: Transitions) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Observations (rows, state_dim), actions (rows, action_dim) and spans (s, 2) of valid rows.

    A span ends wherever the next transition does not continue it, and repeats its last action.
    """
    columns = data.obs, data.action, data.next_obs, data.trial
    obs, action, next_obs, trial = (np.asarray(c)[np.asarray(data.valid)] for c in columns)
    is_break = (trial[1:] != trial[:-1]) | (obs[1:] != next_obs[:-1]).any(1)
    last_rows = np.flatnonzero(np.append(is_break, True))
    stops = last_rows + 2 + np.arange(len(last_rows))
    obs = np.insert(obs.astype(float), last_rows + 1, next_obs[last_rows], axis=0)
    action = np.insert(action.astype(float), last_rows + 1, action[last_rows], axis=0)
    return obs, action, np.column_stack([np.append(0, stops[:-1]), stops])


def make_series(spec: Spec, data: Transitions) -> tuple[Series, Scaling]:
    """The standardized series of the valid rows, and its scaling."""
    obs, action, spans = join_transitions(data)
    outputs, is_angle = obs[:, get_output_columns(spec)], get_angle_mask(spec)
    inputs = np.column_stack([action, obs[:, list(spec.exogenous)]])
    center = np.where(is_angle, np.angle(np.exp(1j * outputs * is_angle).sum(0)), 0.0)
    outputs = wrap_angles(outputs - center, is_angle) + center
    is_periodic = is_angle & (np.ptp(outputs, axis=0) > MAX_LINEAR_ANGLE_RANGE)
    outputs[:, is_periodic] = np.unwrap(outputs[:, is_periodic], axis=0)

    output_mean, output_std = _compute_mean_std(outputs)
    output_mean, output_std = output_mean * ~is_periodic, np.where(is_periodic, 1.0, output_std)
    input_mean, input_std = _compute_mean_std(inputs)
    outputs, inputs = (outputs - output_mean) / output_std, (inputs - input_mean) / input_std
    series = Series(outputs, inputs, spans, np.flatnonzero(is_periodic), np.ones(len(obs), bool))
    scaling = Scaling(output_mean, output_std, input_mean, input_std, inputs.min(0), inputs.max(0))
    return series, scaling


def _compute_mean_std(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A constant column is scaled by its magnitude, and becomes exactly 0."""
    is_constant, first = np.ptp(values, axis=0) == 0, values[0]
    magnitude = np.where(first == 0, 1.0, np.abs(first))
    return (
        np.where(is_constant, first, values.mean(0)),
        np.where(is_constant, magnitude, values.std(0)),
    )
