"""Companions: the policies, `(obs, key) -> action`, of the agents that do not learn."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array

from jaxmarl_gp.types import validate_integer

Companion = Callable[[Array, Array], Array]


@dataclasses.dataclass(frozen=True)
class Changing:
    """A companion that acts as `before` up to trial `last`, and as `after` from `last + over` on.

    In between its action is interpolated linearly. With `over=1` it switches at once.
    """

    before: Companion
    after: Companion
    last: int
    over: int = 1

    def __post_init__(self) -> None:
        validate_integer("over", self.over)

    def __call__(self, obs: Array, key: Array) -> Array:
        return self.before(obs, key)

    def at_trial(self, trial: Array) -> Companion:
        weight = jnp.clip((trial - self.last) / self.over, 0, 1)
        return lambda obs, key: (1 - weight) * self.before(obs, key) + weight * self.after(obs, key)


def get_trial_companions(companions: Sequence[Companion], trial: Array) -> tuple[Companion, ...]:
    """The companions' policies in a trial. Those with an `at_trial` method are nonstationary."""
    return tuple(c.at_trial(trial) if hasattr(c, "at_trial") else c for c in companions)


def sample_companion_actions(companions: Sequence[Companion], obs: Array, key: Array) -> Array:
    """Their independent actions at one observation, concatenated."""
    keys = jax.random.split(key, len(companions))
    actions = [jnp.zeros(0)]
    # Consecutive agents with one policy are traced once, so compile time is independent of length.
    for _, group in itertools.groupby(range(len(companions)), lambda i: id(companions[i])):
        indices = list(group)
        act = jax.vmap(companions[indices[0]], (None, 0))
        actions.append(jnp.ravel(act(obs, keys[indices[0] : indices[-1] + 1])))
    return jnp.concatenate(actions)
