"""A learned policy as a function of observations, and a controller for one episode."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from jaxmarl_gp.control_flow import jit_stage, strip_weak_types
from jaxmarl_gp.protocols import HistoryDependent, Learner
from jaxmarl_gp.training.fingerprint import LearnerScope, to_arrays
from jaxmarl_gp.training.prng import PrngStream, derive_key, make_root_key
from jaxmarl_gp.types import Spec, StepContext

GREEDY = make_root_key(0), np.int64(0), np.False_  # the last arguments of `select_action`
MAX_BATCH_SIZE = 256  # observations in one call, which bounds memory and the number of compiles


@functools.partial(jax.jit, static_argnums=(0, 3))
def init_carry(spec: Spec, learner: Learner, state: Any, batch_shape: tuple[int, ...] = ()) -> Any:
    """The carry at the start of an episode, or of a batch of episodes."""
    carry = strip_weak_types(learner.init_carry(spec, state))
    return jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, batch_shape + leaf.shape), carry)


@jit_stage(0, optimize=True)
def select_action(
    spec: Spec,
    learner: Learner,
    state: Any,
    carry: Any,
    context: StepContext,
    root_key: Any,
    trial: Any,
    explore: Any,
) -> tuple[Array, Any]:
    """The learner's action (action_dim,) within the limits of `spec`, and its next carry.

    Trials, evaluation, agents and controllers share this one program.
    """
    key = derive_key(root_key, PrngStream.EXPLORE, trial)
    return _act(spec, learner, state, key, explore, carry, context)


@functools.partial(jax.jit, static_argnums=0)
def select_greedy_actions(
    spec: Spec, learner: Learner, state: Any, carry: Any, context: StepContext
) -> tuple[Array, Any]:
    """The greedy `select_action` for a batch (n, ...) of episodes at the same step."""
    act = functools.partial(_act, spec, learner, state, jax.random.key(0), False)
    axes: Any = (0, None, 0)
    return jax.vmap(act, (0, StepContext(*axes)))(carry, context)


def _act(
    spec: Spec,
    learner: Learner,
    state: Any,
    key: Array,
    explore: Any,
    carry: Any,
    context: StepContext,
) -> tuple[Array, Any]:
    action, carry = learner.act(spec, state, carry, context, key, explore=explore)
    action = spec.constrain_action(jnp.asarray(action, float), context.previous_action)
    return action, strip_weak_types(carry)


def requires_history(learner: Learner, spec: Spec, state: Any) -> bool:
    """Whether the learner's greedy action depends on earlier steps."""
    return isinstance(learner, HistoryDependent) and bool(learner.requires_history(spec, state))


class Policy:
    """Greedy actions (..., action_dim) for observations (..., state_dim), in NumPy.

    Discrete actions are integers, and have no last axis if there is only one.

    Attributes:
        learner: The learner, with array leaves.
        spec: The task's specification.
        state: The learner's state.
        initial_carry: The learner's carry at the start of an episode.
        action_slice: The dimensions of the joint action that are returned.
        scope: `with policy.scope():` is the context in which to call the learner's methods.
    """

    def __init__(
        self,
        learner: Learner,
        spec: Spec,
        state: Any,
        agent: int | None = None,
        scope: LearnerScope | None = None,
    ) -> None:
        self.spec, self.scope = spec, scope or LearnerScope(learner, spec)
        self.action_slice = slice(None) if agent is None else spec.get_action_slice(agent)
        with self.scope():
            self.learner, self.state = jax.device_put((to_arrays(learner), state))
            self.initial_carry = init_carry(spec, self.learner, self.state)
            self._requires_history = requires_history(learner, spec, self.state)

    def make_controller(self) -> "Controller":
        """A callable for one episode, which holds the history and the planner's warm start."""
        return Controller(self)

    def __call__(self, obs: ArrayLike) -> np.ndarray:
        if self.spec.max_action_change or self._requires_history:
            raise ValueError(
                "this policy depends on earlier steps: for each episode call "
                "controller = policy.make_controller(), and then controller(obs) at each step"
            )
        obs = np.atleast_1d(np.asarray(obs, float))
        if obs.shape[-1] != self.spec.state_dim:
            raise ValueError(f"obs must have shape (..., {self.spec.state_dim}), got {obs.shape}")
        rows = validate_array("obs", obs, obs.shape).reshape(-1, self.spec.state_dim)
        action = np.empty((len(rows), self.spec.action_dim))
        for start in range(0, len(rows), MAX_BATCH_SIZE):
            batch = rows[start : start + MAX_BATCH_SIZE]
            # Powers of two keep the compiles few. Under vmap a cond would run both branches.
            padded = batch.take(range(1 << (len(batch) - 1).bit_length()), axis=0, mode="clip")
            selected = Controller(self).advance(padded if len(batch) > 1 else batch[0])
            action[start : start + len(batch)] = np.atleast_2d(selected)[: len(batch)]
        action = action.reshape(*obs.shape[:-1], self.spec.action_dim)
        return format_action(self.spec, action[..., self.action_slice])


class Controller:
    """A policy during one episode. Call it once at each step."""

    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        self._step = 0
        self._carry = policy.initial_carry
        self._previous_action: Any = policy.spec.neutral_action

    def __call__(self, obs: ArrayLike, previous_action: ArrayLike | None = None) -> np.ndarray:
        """The greedy action for `obs` (state_dim,).

        Args:
            obs: The current observation.
            previous_action: The action that was really applied before it. By default the last one
                returned, and at the first step the valid action nearest to zero.
        """
        spec, own = self.policy.spec, self.policy.action_slice
        obs = validate_array("obs", obs, (spec.state_dim,))
        if previous_action is not None:
            joint = np.array(self._previous_action)
            joint[own] = validate_array("previous_action", previous_action, joint[own].shape)
            self._previous_action = joint
        return format_action(spec, self.advance(obs)[own].copy())

    def advance(self, obs: np.ndarray) -> np.ndarray:
        """The joint action as floats, without validation. `obs` may have one batch axis."""
        policy, batch_shape = self.policy, obs.shape[:-1]
        fixed = policy.spec, policy.learner, policy.state
        with policy.scope():
            if batch_shape and self._step == 0:
                self._carry = init_carry(*fixed, batch_shape)
                self._previous_action = np.tile(self._previous_action, (*batch_shape, 1))
            inputs: Any = obs, np.int64(self._step), self._previous_action
            arguments = *fixed, self._carry, StepContext(*inputs)
            if batch_shape:
                action, self._carry = select_greedy_actions(*arguments)
            else:
                action, self._carry = select_action(*arguments, *GREEDY)
        self._step, self._previous_action = self._step + 1, np.asarray(action)
        return self._previous_action


def format_action(spec: Spec, action: np.ndarray) -> np.ndarray:
    """Discrete actions as integers, without the last axis if its length is 1."""
    if not spec.discrete:
        return action
    integers = np.rint(action).astype(int)
    return integers[..., 0][()] if integers.shape[-1] == 1 else integers


def validate_array(name: str, values: Any, shape: tuple[int, ...]) -> np.ndarray:
    """A finite copy of that shape. A driver may write each reading into the same array."""
    array = np.array(values, float, ndmin=1)
    if array.shape != shape:
        raise ValueError(f"{name} must have shape {shape}, got {array.shape}")
    if not (finite := np.isfinite(array)).all():
        index = tuple(np.argwhere(~finite)[0].tolist())
        raise ValueError(f"{name} must not be NaN or infinite, got {array[index]} at index {index}")
    return array
