"""Detecting that companions have changed, from the old model's errors on new transitions."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array

from jaxmarl_gp.models.dynamics import MultiOutputData, MultiOutputPosterior
from jaxmarl_gp.models.gp_model import GPModel
from jaxmarl_gp.models.impacts import ImpactFilter
from jaxmarl_gp.models.training_data import build_training_data, select_dynamics_data
from jaxmarl_gp.protocols import Info
from jaxmarl_gp.types import Transitions

CHANGE_Z_THRESHOLD = 3.0  # an unchanged, calibrated model has a median |z| of 0.67
MAX_TEST_ROWS, MIN_TEST_ROWS = 64, 8
RANGE_MARGIN = 0.05
MIN_RELATIVE_STD = 0.1  # of a target's standard deviation: smaller errors are model bias


def track_changes(previous: GPModel, model: GPModel, data: Transitions) -> tuple[GPModel, Info]:
    """`model` with any change recorded that the rows since `previous` show, and diagnostics."""
    rows, old_count, info = build_training_data(previous, data), previous.row_count, {}
    is_familiar = select_familiar_rows(rows.state, data.valid, old_count)
    dynamics = _exclude_known_impacts(previous, select_dynamics_data(previous, rows))
    surprise = compute_surprise(
        previous.posteriors.dynamics, dynamics, old_count, is_familiar
    ).max()
    change_rows = jnp.roll(model.change_rows, 1).at[0].set(old_count)
    change_rows = jnp.where(surprise > CHANGE_Z_THRESHOLD, change_rows, model.change_rows)
    first_rows = model.companion_first_rows
    if rows.companions is not None:
        policies = previous.posteriors.companions, rows.companions
        scores = compute_surprise(*policies, old_count, is_familiar)
        scores = jax.ops.segment_max(scores, model.layout.companion_index, len(first_rows))
        differs = scores > CHANGE_Z_THRESHOLD
        first_rows = jnp.where(differs, old_count, first_rows)
        info["changed_companion"] = jnp.where(differs.any(), scores.argmax(), -1)
        surprise = jnp.maximum(surprise, scores.max())
    model = dataclasses.replace(model, change_rows=change_rows, companion_first_rows=first_rows)
    return model, info | {"surprise": surprise, "change_noticed": surprise > CHANGE_Z_THRESHOLD}


def _exclude_known_impacts(model: GPModel, data: MultiOutputData) -> MultiOutputData:
    """Where impacts have occurred before, further ones show no change."""
    detect = jax.vmap(ImpactFilter.detect, (0, None, 1), 1)
    impacts = data.mask & detect(model.estimates.dynamics.impacts, data.x, data.y)
    is_old = jnp.arange(len(impacts))[:, None] < model.estimates.row_count
    return data._replace(mask=data.mask & ~(impacts & (impacts & is_old).any(0)))


def select_familiar_rows(states: Array, valid: Array, old_row_count: Array) -> Array:
    """Which states (n, d) lie near the range of the old rows.

    Beyond it a linear model is confident, but has not yet met the system's stops.
    """
    is_old = (valid & (jnp.arange(len(valid)) < old_row_count))[:, None]
    low = states.min(0, where=is_old, initial=jnp.inf)
    high = states.max(0, where=is_old, initial=-jnp.inf)
    margin = RANGE_MARGIN * (high - low)
    return ((states >= low - margin) & (states <= high + margin)).all(1)


def compute_surprise(
    posterior: MultiOutputPosterior, data: MultiOutputData, old_row_count: Array, is_familiar: Array
) -> Array:
    """Each output's median |z|-score (e,) on the new rows; 0 if there are too few.

    Only rows count at which the model's own variance is small, since an error elsewhere shows
    that the state is new and not that the system has changed. The familiar rows (n,) among them
    must show the change too.
    """
    index = jnp.arange(len(data.x))
    old_std = data.y.std(0, where=data.mask & (index < old_row_count)[:, None])
    rows = old_row_count + jnp.arange(MAX_TEST_ROWS)
    x, y = (leaf.at[rows].get(mode="clip") for leaf in data[:2])
    mean, variance = jax.vmap(posterior.predict)(x)
    floor = posterior.gps.noise_variance + (MIN_RELATIVE_STD * old_std) ** 2
    tested = data.mask.at[rows].get(mode="fill", fill_value=False) & (variance < floor)
    scores = jnp.where(tested, jnp.abs(y - mean) / jnp.sqrt(variance + floor), jnp.nan)
    # With few rows for each input, a model can be certain and wrong.
    is_established = (old_row_count >= 5 * jnp.sum(jnp.ptp(data.x, axis=0) > 0)) & (old_std > 0)
    is_testable = is_established & (tested.sum(0) >= MIN_TEST_ROWS)
    familiar = jnp.where(is_familiar.at[rows].get(mode="clip")[:, None], scores, jnp.nan)
    surprise = jnp.nanmedian(jnp.stack([scores, familiar]), axis=1).min(0)
    return jnp.where(is_testable, jnp.nan_to_num(surprise), 0.0)
