"""The contract between world models and planners, which import nothing of each other.

Both work on *planning states* (z,), which a model derives from the recent observations, and on
action features (a,) as `action_encoding` defines them.
"""

import abc
from typing import Any, NamedTuple, Protocol, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxmarl_gp.action_encoding import encode_action
from jaxmarl_gp.protocols import Info
from jaxmarl_gp.types import Spec, Transitions, wrap_angle


class History(NamedTuple):
    """The current observation and the L steps before it, newest first."""

    obs: Array  # (L + 1, state_dim)
    action: Array  # (L, a)

    @classmethod
    def from_rest(cls, obs: Array, action: Array, length: int) -> Self:
        """The history of a system that has been at `obs` (state_dim,) under `action` (a,)."""
        return cls(jnp.tile(obs, (length + 1, 1)), jnp.tile(action, (length, 1)))

    def advance(self, action: Array, next_obs: Array) -> Self:
        obs, actions = jnp.vstack([next_obs, self.obs]), jnp.vstack([action, self.action])
        return type(self)(obs[:-1], actions[:-1])


class Prediction(NamedTuple):
    """A Gaussian next state with independent dimensions."""

    mean: Array  # (z,)
    epistemic_variance: Array  # (z,) of the model's belief about the mean
    noise_variance: Array  # (z,) of the system, companions included


class FittedModel(abc.ABC):
    """A pytree that predicts one step. Only `predict` is required.

    By default the planning state is the observation, episodes never terminate, and the learner
    must be given the reward function.
    """

    spec: Spec

    @abc.abstractmethod
    def predict(self, state: Array, action: Array) -> Prediction:
        """The next state after action features (a,) in a planning state (z,)."""

    def predict_mean(self, state: Array, action: Array) -> Array:
        """The mean of `predict`, which planners evaluate and differentiate most often."""
        return self.predict(state, action).mean

    def predict_reward(self, state: Array, action: Array, next_state: Array) -> Array:
        """The expected reward (), excluding the terminal reward."""
        raise ValueError(f"{type(self).__name__} does not learn rewards: give the learner `reward`")

    def predict_reward_std(self, state: Array, action: Array, next_state: Array) -> Array:
        """The standard deviation () of the belief about that reward."""
        return jnp.zeros(())

    def predict_termination(self, next_state: Array) -> tuple[Array, Array]:
        """The probability () of terminating in this state, and the extra reward () if so."""
        return jnp.zeros(()), jnp.zeros(())

    def compute_intrusion(self, state: Array) -> Array:
        """From 0 to 1 () as a state (z,) nears a contact that the model cannot predict."""
        return jnp.zeros(())

    def propagate(self, mean: Array, covariance: Array, action: Array) -> tuple[Array, Array]:
        """The next mean (z,) and covariance (z, z) of a Gaussian state, by linearization."""
        prediction = self.predict(mean, action)
        jacobian = jax.jacfwd(self.predict_mean)(mean, action)
        added = jnp.diag(prediction.epistemic_variance + prediction.noise_variance)
        return prediction.mean, jacobian @ covariance @ jacobian.T + added

    def encode(self, history: History) -> Array:
        """The planning state (z,). Its first `state_dim` values describe the newest observation."""
        return history.obs[0]

    def decode(self, state: Array) -> Array:
        """The observation (state_dim,) of a planning state (z,)."""
        return state

    def decode_moments(self, mean: Array, covariance: Array) -> tuple[Array, Array]:
        """The mean (state_dim,) and covariance of the observation of a Gaussian state."""
        jacobian = jax.jacfwd(self.decode)(mean)
        return self.decode(mean), jacobian @ covariance @ jacobian.T

    @property
    def periodic(self) -> Array:
        """Which dimensions (z,) of the planning state are angles."""
        return jnp.asarray(np.isin(np.arange(self.spec.state_dim), self.spec.angles))

    @property
    def max_history(self) -> int:
        """L of the `History` that `encode` receives."""
        return 0

    @property
    def history_length(self) -> Array:
        """How many of those past steps the predictions depend on."""
        return jnp.array(0)

    def subtract(self, state: Array, reference: Array) -> Array:
        """state − reference (..., z), with angles wrapped."""
        return jnp.where(self.periodic, wrap_angle(state - reference), state - reference)

    def select_outputs(self, dims: Array) -> "FittedModel":
        """A model that may be faster by predicting only the state dimensions `dims` (r,)."""
        return self


class WorldModel(Protocol):
    """Settings from which a `FittedModel` is learned."""

    def init(self, spec: Spec) -> Any:
        """A `FittedModel` before any data, with the shapes of every later one."""

    def fit(self, previous: Any, data: Transitions, key: Array) -> tuple[Any, Info]:
        """The model of all valid rows of `data`. Invalid rows are finite, and may be anywhere."""


class Experience(NamedTuple):
    """Transitions as planning states and action features. Invalid rows are finite."""

    state: Array  # (n, z)
    action: Array  # (n, a)
    reward: Array  # (n,)
    next_state: Array  # (n, z)
    terminated: Array  # (n,) bool
    valid: Array  # (n,) bool
    step: Array  # (n,) int: how many consecutive steps precede the row

    @classmethod
    def from_transitions(cls, model: FittedModel, data: Transitions) -> Self:
        spec, rows = model.spec, jnp.arange(len(data.valid))
        follows = (data.trial == jnp.roll(data.trial, 1)) & jnp.roll(data.valid, 1) & data.valid
        follows &= (data.obs == jnp.roll(data.next_obs, 1, 0)).all(1)
        step = rows - lax.cummax(jnp.where(follows, 0, rows))
        action, lags = encode_action(spec, data.action), jnp.arange(model.max_history + 1)
        past = rows[:, None] - jnp.minimum(lags, step[:, None])
        neutral = encode_action(spec, jnp.asarray(spec.neutral_action))
        known = (lags[1:] <= step[:, None])[..., None]
        history = History(data.obs[past], jnp.where(known, action[past[:, 1:]], neutral))
        advanced = jax.vmap(History.advance)(history, action, data.next_obs)
        state, next_state = (jax.vmap(model.encode)(h) for h in (history, advanced))
        terminated = data.terminated & data.valid
        return cls(state, action, data.reward, next_state, terminated, data.valid, step)


class Query(NamedTuple):
    """What a planner knows when it selects one action."""

    state: Array  # (z,)
    step: Array  # () int, from 0 in each episode
    previous_action: Array  # (a,)
    explore: Any  # () bool
    noise: Array  # (a,) exploration noise to add where that is safe; zero if not exploring
    action_low: Array  # (a,) the trust region of continuous actions, within [−1, 1]
    action_high: Array  # (a,)
    disturbance: Array  # (z,) estimated constant offset of the model's predictions


class Planner(abc.ABC):
    """Maximizes an `Objective` on a `FittedModel`. Only `select_action` is required."""

    def init(self, model: FittedModel, objective: Any) -> Any:
        """The plan before any data, with the shapes of every later one."""
        return ()

    def plan(
        self, model: FittedModel, objective: Any, previous: Any, data: Experience, key: Array
    ) -> tuple[Any, Info]:
        """What can be computed ahead of acting, such as values. Called after each fit."""
        return previous, {}

    def init_carry(self, model: FittedModel, objective: Any, plan: Any) -> Any:
        """What `select_action` passes from step to step, such as a warm start."""
        return ()

    @abc.abstractmethod
    def select_action(
        self, model: FittedModel, objective: Any, plan: Any, carry: Any, query: Query
    ) -> tuple[Array, Any]:
        """The action features (a,) and the next carry."""
