"""The static layout of the GP world model's planning state and inputs."""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmarl_gp.action_encoding import encode_action, get_action_feature_count
from jaxmarl_gp.models.features import get_feature_count
from jaxmarl_gp.types import Spec

MAX_HISTORY, MAX_LAGGED_STATE_DIM = 4, 12  # of the default history
MAX_PRODUCTS = 24


@dataclasses.dataclass(frozen=True)
class Layout:
    """A planning state is (state, lag 1, …, lag L). Lag k is the change of the controlled
    dimensions k steps ago, and the action features that caused it.

    The dynamics' input is (state features, lags, action, companions' actions, regime). The regime
    of a row counts the changes detected since. Predictions are for regime 0, so the weight and the
    length scale of that input determine how much older rows still count.
    """

    spec: Spec
    history: int | None  # L; None for as many lags as keep the planning state small
    observe_actions: bool

    @property
    def controlled(self) -> np.ndarray:
        """The indices of the dimensions that are not exogenous."""
        return np.setdiff1d(np.arange(self.spec.state_dim), self.spec.exogenous)

    @property
    def lag_dim(self) -> int:
        return len(self.controlled) + get_action_feature_count(self.spec)

    @property
    def max_history(self) -> int:
        fitting = (MAX_LAGGED_STATE_DIM - self.spec.state_dim) // self.lag_dim
        return int(np.clip(fitting, 0, MAX_HISTORY)) if self.history is None else self.history

    @property
    def state_lags(self) -> np.ndarray:
        """The lag (z,) of each dimension of the planning state."""
        lags = np.repeat(np.arange(1, self.max_history + 1), self.lag_dim)
        return np.pad(lags, (self.spec.state_dim, 0))

    @property
    def input_lags(self) -> np.ndarray:
        """The lag of each input of the dynamics."""
        return np.pad(self.state_lags, (len(self.spec.angles), self.extra_dim))

    @property
    def is_lagged_change(self) -> np.ndarray:
        """Which inputs of the dynamics are earlier changes of the state."""
        is_change = np.tile(np.arange(self.lag_dim) < len(self.controlled), self.max_history)
        return np.pad(is_change, (get_feature_count(self.spec), self.extra_dim))

    @property
    def product_indices(self) -> np.ndarray:
        """Pairs (2, p) of the dynamics' inputs: a feature that may be a sine, and an action."""
        spec, feature_count = self.spec, get_feature_count(self.spec)
        declared = np.r_[spec.angles, spec.state_dim : feature_count]
        features = declared if spec.angles else np.arange(feature_count)
        actions = len(self.input_lags) - self.extra_dim + np.arange(get_action_feature_count(spec))
        pairs = np.reshape(np.meshgrid(features, actions), (2, -1)).astype(int)
        return pairs if feature_count > 1 and pairs.shape[1] <= MAX_PRODUCTS else pairs[:, :0]

    @property
    def reward_input_dim(self) -> int:
        return get_feature_count(self.spec) + self.extra_dim

    @property
    def extra_dim(self) -> int:
        """The inputs that follow the state: all actions, and the regime."""
        return get_action_feature_count(self.spec) + len(self.companion_index) + 1

    @property
    def companion_index(self) -> np.ndarray:
        """The companion that each feature of the companions' actions belongs to."""
        spec = self.spec
        if not self.observe_actions:
            return np.zeros(0, int)
        index = np.repeat(np.arange(len(spec.companion_seats)), spec.companion_seats)
        sizes = np.subtract(spec.companion_high, spec.companion_low) + 1 if spec.discrete else 1
        return np.repeat(index, np.asarray(sizes, int))

    def encode_companion_action(self, action: Array) -> Array:
        """Continuous actions (..., companion_dim) as they are, and discrete ones as one-hot."""
        if not self.spec.discrete:
            return jnp.asarray(action)
        low, high = self.spec.companion_low, self.spec.companion_high
        return encode_action(
            dataclasses.replace(self.spec, action_low=low, action_high=high), action
        )
