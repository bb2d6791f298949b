"""A controller that only evaluates GPs. The exported C computes the same, step for step."""

import dataclasses
from typing import NamedTuple

import numpy as np

from jaxmarl_gp.action_encoding import get_choice_counts
from jaxmarl_gp.models.identification.preprocessing import (
    get_angle_mask,
    get_output_columns,
    wrap_angles,
)
from jaxmarl_gp.planning.policy_gp import PolicyGP
from jaxmarl_gp.types import Spec


@dataclasses.dataclass(frozen=True)
class InputLayout:
    """The policy GP's input, in this order and with lags newest first.

    It holds the observation with sines in place of angles, the cosines of the angles, past changes
    of the outputs, past actions, and the estimated disturbance of the outputs.
    """

    spec: Spec
    change_lags: int
    action_lags: int
    has_disturbance: bool

    @property
    def outputs(self) -> np.ndarray:
        return get_output_columns(self.spec)

    @property
    def sizes(self) -> tuple[int, ...]:
        """Of the observation's features, the changes, the actions and the disturbance."""
        spec, p = self.spec, len(self.outputs)
        lags = self.change_lags * p, self.action_lags * spec.action_dim
        return spec.state_dim + len(spec.angles), *lags, self.has_disturbance * p

    def expand_mask(self, is_used: np.ndarray, disturbance: bool = True) -> np.ndarray:
        """Which inputs describe the observation dimensions `is_used` (state_dim,), or actions."""
        outputs, (_, change_size, action_size, size) = is_used[self.outputs], self.sizes
        parts = is_used, is_used[list(self.spec.angles)], np.resize(outputs, change_size)
        return np.concatenate([*parts, np.ones(action_size, bool), (outputs & disturbance)[:size]])


class Observer(NamedTuple):
    """The filter of one-step prediction errors that removes offsets from tracking, as in `CPT`."""

    dynamics: PolicyGP  # from the input and the action to the change of the outputs
    threshold: np.ndarray  # (p,) the squared innovation at which the gain is halfway
    min_gain: float
    max_gain: float


class DistilledPolicy(NamedTuple):
    layout: InputLayout
    gp: PolicyGP  # its outputs are action features: within ±1, or one score for each choice
    observer: Observer | None

    def compute_action(self, inputs: np.ndarray, previous_action: np.ndarray) -> np.ndarray:
        """The actions (b, action_dim), within the bounds and the rate limit."""
        spec, features = self.layout.spec, self.gp.predict(inputs)
        low, high = np.array(spec.action_low), np.array(spec.action_high)
        if spec.discrete:
            parts = np.split(features, np.cumsum(get_choice_counts(spec))[:-1], axis=1)
            return low + np.column_stack([part.argmax(1) for part in parts])
        action = (features * (high - low) + low + high) / 2
        return np.clip(action, *get_action_range(spec, previous_action))


class InputFilter:
    """The history and the disturbance estimate of a batch of episodes."""

    def __init__(self, layout: InputLayout, observer: Observer | None) -> None:
        self.layout, self.observer = layout, observer
        self._previous: tuple[np.ndarray, np.ndarray] | None = None  # observations, inputs

    def update(self, obs: np.ndarray, previous_action: np.ndarray) -> np.ndarray:
        """The inputs (b, size) at observations (b, state_dim), which follow `previous_action`."""
        layout, angles = self.layout, list(self.layout.spec.angles)
        features = np.hstack([obs, np.cos(obs[:, angles])])
        features[:, angles] = np.sin(obs[:, angles])
        _, change_size, action_size, disturbance_size = layout.sizes
        if self._previous is None:  # the system is assumed to have been at rest
            changes, disturbance = (
                np.zeros((len(obs), n)) for n in (change_size, disturbance_size)
            )
            actions = np.tile(previous_action, layout.action_lags)
        else:
            previous_obs, inputs = self._previous
            _, changes, actions, disturbance = np.split(
                inputs, np.cumsum(layout.sizes)[:-1], axis=1
            )
            change = wrap_angles(
                (obs - previous_obs)[:, layout.outputs], get_angle_mask(layout.spec)
            )
            changes = np.hstack([change, changes])[:, :change_size]
            actions = np.hstack([previous_action, actions])[:, :action_size]
            if self.observer is not None:
                dynamics, threshold, min_gain, max_gain = self.observer
                predicted = dynamics.predict(np.hstack([inputs, previous_action]))
                innovation = change - predicted - disturbance
                fraction = innovation**2 / (innovation**2 + threshold)
                disturbance = (
                    disturbance + (min_gain + (max_gain - min_gain) * fraction) * innovation
                )
        self._previous = obs, np.hstack([features, changes, actions, disturbance])
        return self._previous[1]


def get_action_range(spec: Spec, previous_action: np.ndarray) -> np.ndarray:
    """The lowest and highest actions (2, b, action_dim) that may follow `previous_action`."""
    # As in `Spec.constrain_action`, the margin keeps the change within its limit after rounding.
    change = np.array(spec.max_action_change or np.inf) * (1 - 1e-12)
    bounds = previous_action - change, previous_action + change
    return np.clip(bounds, spec.action_low, spec.action_high)
