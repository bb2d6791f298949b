"""Environments made of plain JAX functions."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from chex import ArrayTree
from jax import Array

from jaxmarl_gp.envs.base import Environment, StepResult
from jaxmarl_gp.types import Spec, validate_integer


def flatten_tree(tree: ArrayTree) -> Array:
    return jnp.concatenate([jnp.ravel(leaf).astype(float) for leaf in jax.tree.leaves(tree)])


@dataclasses.dataclass(frozen=True)
class FunctionEnvironment(Environment):
    """The result of `from_functions`."""

    task: Spec
    reset_function: Callable[[Array], Any]
    step_function: Callable[[Any, Array, Array], Sequence[Any]]
    observe: Callable[[Any], Any]
    eval_episodes: int = 20

    def __post_init__(self) -> None:
        validate_integer("eval_episodes", self.eval_episodes)

    @property
    def spec(self) -> Spec:
        return self.task

    def reset(self, key: Array) -> tuple[ArrayTree, Array]:
        state = self.reset_function(key)
        return state, flatten_tree(self.observe(state))

    def step(self, state: Any, action: Array, key: Array) -> StepResult:
        action = jnp.clip(action, jnp.array(self.spec.action_low), jnp.array(self.spec.action_high))
        state, reward, *flags = self.step_function(state, action, key)
        terminated = jnp.reshape(flags[0] if flags else False, ()).astype(bool)
        obs = flatten_tree(self.observe(state))
        return state, obs, jnp.reshape(reward, ()).astype(float), terminated


def from_functions(
    reset: Callable[[Array], Any],
    step: Callable[[Any, Array, Array], Sequence[Any]],
    *,
    observe: Callable[[Any], Any] = flatten_tree,
    eval_episodes: int = 20,
    **spec_fields: Any,
) -> FunctionEnvironment:
    """An environment from plain JAX functions.

    Args:
        reset: `key -> state`, where a state is an array or any pytree of arrays.
        step: `(state, action, key) -> (state, reward)`, or `(state, reward, terminated)`.
        observe: `state -> observation`. By default the whole state is observed.
        eval_episodes: The number of episodes in an evaluation.
        **spec_fields: Fields of `Spec`: `action_low`, `action_high`, `trial_steps`, and optional
            ones such as `angles`, `exogenous` or `state_high`. `state_dim` is inferred.
    """
    with jax.enable_x64(True):
        key = jax.random.key(0)
        state = jax.eval_shape(reset, key)
        (state_dim,) = jax.eval_shape(lambda state: flatten_tree(observe(state)), state).shape
        spec = Spec(**spec_fields | {"state_dim": state_dim})
        result = jax.eval_shape(step, state, jnp.zeros(spec.action_dim), key)
    if not isinstance(result, tuple) or len(result) not in (2, 3):
        raise ValueError("step must return (state, reward) or (state, reward, terminated)")
    spec = dataclasses.replace(spec, terminates=len(result) == 3)
    return FunctionEnvironment(spec, reset, step, observe, eval_episodes)
