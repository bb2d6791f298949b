"""Angles advanced to the middle of a step, as inputs of the dynamics.

Forces act along the whole step. At its midpoint, the sine and cosine of a fast angle explain what
the GP would otherwise have to learn as an interaction with the angular velocity.
"""

import jax.numpy as jnp
from jax import Array, lax

from jaxmarl_gp.gp.fitting import standardize_columns
from jaxmarl_gp.gp.semiparametric import fit_ridge
from jaxmarl_gp.models.features import FeatureMap

MIN_CORRELATION = 0.9  # of a position's change with the dimension that is its velocity
MAX_VARIANCE_RATIO = 4.0  # beyond it, the system applies forces at the start of a step


def fit_midpoint_map(
    feature_map: FeatureMap, states: Array, deltas: Array, x: Array, mask: Array
) -> Array:
    """The matrix (d, d) that adds half a step at its velocity to each angle of a state.

    Args:
        feature_map: Of the model.
        states: Those (n, d) before each step.
        deltas: Their changes (n, d).
        x: The dynamics' inputs (n, k), which begin with the features of `states`.
        mask: The valid rows (n,).
    """
    eye, targets = jnp.eye(states.shape[1]), standardize_columns(deltas, mask)[0]
    shift = find_velocities(states, deltas, mask, ~feature_map.periodic) / 2
    shift *= feature_map.periodic[:, None]

    def compute_linear_variance(matrix: Array) -> Array:
        features = feature_map.to_features(states @ matrix.T)
        inputs = standardize_columns(x.at[:, : features.shape[1]].set(features), mask)[0]
        return fit_ridge(inputs, targets, mask)[1]

    at_start, at_midpoint = lax.map(compute_linear_variance, jnp.stack([eye, eye + shift]))
    return eye + shift * (at_midpoint < MAX_VARIANCE_RATIO * at_start)


def find_velocities(
    states: Array, deltas: Array, mask: Array, candidates: Array | bool = True
) -> Array:
    """The matrix (d, d) whose row i gives the change of dimension i from its velocity alone.

    That is the one of the `candidates` (d,) with which the change correlates. If none does, the
    row is zero. The other arguments are those of `fit_midpoint_map`.
    """
    (inputs, input_scale), (targets, target_scale) = (
        standardize_columns(a, mask) for a in (states, deltas)
    )
    eye = jnp.eye(states.shape[1])
    correlation = targets.T @ inputs / mask.sum() * candidates * (1 - eye)
    correlation *= eye[jnp.abs(correlation).argmax(1)] * (jnp.abs(correlation) > MIN_CORRELATION)
    return correlation * target_scale[:, None] / input_scale
