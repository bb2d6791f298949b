"""Transitions as the inputs and targets of each GP."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmarl_gp.model_protocols import Experience
from jaxmarl_gp.models.dynamics import (
    MultiOutputData,
    restrict_history,
    unwrap_angle_deltas,
)
from jaxmarl_gp.models.gp_model import Estimates, GPModel
from jaxmarl_gp.models.reward import RewardData
from jaxmarl_gp.types import Transitions


class TrainingData(NamedTuple):
    """The rows of each GP."""

    dynamics: MultiOutputData
    state: Array  # (n, d)
    delta: Array  # (n, d) its change, of which the dynamics' targets omit the prior mean
    step: Array  # (n,) each row's index in its episode
    reward: RewardData
    companions: MultiOutputData | None


def build_training_data(model: GPModel, data: Transitions) -> TrainingData:
    layout, d, steps = model.layout, model.spec.state_dim, Experience.from_transitions(model, data)
    index, features = jnp.arange(len(data.valid))[:, None], model.get_features(steps.state)
    actions, companions = features[:, :0], None
    if layout.observe_actions:
        assert data.companion_action is not None
        actions = layout.encode_companion_action(data.companion_action)
        is_current = index >= model.companion_first_rows[layout.companion_index]
        companions = MultiOutputData(features, actions, data.valid[:, None] & is_current)
    extra = jnp.column_stack([steps.action, actions, jnp.sum(index < model.change_rows, 1)])
    x = jnp.hstack([features, steps.state[:, d:], extra])
    x *= ~np.isin(np.arange(x.shape[1]), model.setpoints)

    deltas = model.subtract(steps.next_state, steps.state)[:, :d]
    deltas, mask = unwrap_angle_deltas(deltas, x, data.valid, model.feature_map.periodic)
    prior = jax.vmap(model.predict_prior_delta)(steps.state, steps.action)
    is_controlled = np.isin(np.arange(d), layout.controlled)
    dynamics = MultiOutputData(x, (deltas - prior) * is_controlled, jnp.tile(mask[:, None], d))

    # A terminal reward is a discontinuity, which the termination model learns.
    continues = data.valid & ~data.terminated
    mask = jnp.where(continues.any(), continues, data.valid)
    reward = RewardData(features, model.get_features(steps.next_state), extra, data.reward, mask)
    return TrainingData(
        dynamics, steps.state[:, :d], deltas * is_controlled, steps.step, reward, companions
    )


def select_dynamics_data(model: GPModel, rows: TrainingData) -> MultiOutputData:
    """What the dynamics' GPs are conditioned on."""
    data = select_smooth_data(rows, model.estimates)
    lags = jnp.asarray(model.layout.input_lags)
    return restrict_history(data, rows.step, lags, model.history_length)


def select_smooth_data(rows: TrainingData, estimates: Estimates) -> MultiOutputData:
    """The data with angles at the midpoint, derived dimensions zeroed, and no rows at a stop."""
    (x, y, mask), feature_map = rows.dynamics, estimates.feature_map
    features = feature_map.to_features(rows.state @ estimates.midpoint_map.T)
    count = features.shape[1]
    x = x.at[:, :count].set(jnp.where(feature_map.get_sine_features()[0], features, x[:, :count]))
    if derived := estimates.derived:
        x *= ~jnp.pad(derived.is_derived, (0, x.shape[1] - y.shape[1]))
        y *= ~derived.is_derived
    return MultiOutputData(
        x, y, mask & ~estimates.stops.detect_contact(rows.state, rows.delta)[:, None]
    )
