"""A small task whose reward depends on a companion's action, which the state never shows."""

import dataclasses
import math

import jax
import jax.numpy as jnp
from jax import Array

from jaxmarl_gp.envs.base import Environment, StepResult, validate_constants
from jaxmarl_gp.types import Spec, Transitions

BOUND = 2.0  # of both the position and the action


@dataclasses.dataclass(frozen=True, kw_only=True)
class Tug(Environment):
    """Two agents hold an elastic band, and the team's cost is the square of its extension.

    The learner moves its end from x to x + u, while the companion moves the other to a position
    drawn from N((1 − x) / 2, variance). The optimal move is to that mean, with reward −variance.
    """

    variance: float = 0.1

    def __post_init__(self) -> None:
        validate_constants(self, nonnegative="variance")

    @property
    def spec(self) -> Spec:
        return Spec(
            state_dim=1,
            action_low=-BOUND,
            action_high=BOUND,
            trial_steps=20,
            companion_seats=1,
            companion_low=-math.inf,
            companion_high=math.inf,
            supports_set_state=True,
            goal=1 / 3,
        )

    def reset(self, key: Array) -> tuple[Array, Array]:
        state = jax.random.uniform(key, (1,), minval=-1, maxval=1)
        return state, state

    def step(self, state: Array, action: Array, key: Array) -> StepResult:
        next_state = self.successor(state, action)
        extension = (next_state - self.get_companion_action(state, key))[0]
        return next_state, next_state, -(extension**2), jnp.array(False)

    def get_companion_action(self, state: Array, key: Array) -> Array:
        return (1 - state) / 2 + self.variance**0.5 * jax.random.normal(key)

    def successor(self, obs: Array, action: Array) -> Array:
        return jnp.clip(obs + jnp.clip(action, -BOUND, BOUND), -BOUND, BOUND)

    def expected_reward(self, obs: Array, action: Array) -> Array:
        """The individual reward of eq. 2: the team's, averaged over the companion's action."""
        return -((self.successor(obs, action) - (1 - obs) / 2)[..., 0] ** 2) - self.variance

    def judge(self, episode: Transitions) -> tuple[Array, Array]:
        """Success is a mean regret of at most 0.05 per step."""
        regret = -self.variance - self.expected_reward(episode.obs, episode.action)
        return (regret.mean(where=episode.valid) <= 0.05).astype(float), jnp.array(jnp.nan)
