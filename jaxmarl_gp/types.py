"""Types that environments and learners share: the task specification, transitions and statuses."""

import dataclasses
import enum
import math
import numbers
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

_FLOAT_FIELDS = (
    *("action_low", "action_high", "state_low", "state_high", "max_action_change"),
    *("companion_low", "companion_high", "goal"),
)
_INDEX_FIELDS = ("angles", "exogenous", "seats", "companion_seats", "state_sizes")


class Status(enum.IntEnum):
    """The outcome of a trial. Inside `jit` a failure is a code, so one seed cannot stop others."""

    OK = 0
    NON_FINITE_DATA = 1
    FIT_FAILED = 2
    PLAN_FAILED = 3
    ENVIRONMENT_ERROR = 4
    INSUFFICIENT_DATA = 5  # set by `fit`: the log cannot support the policy


@dataclasses.dataclass(frozen=True, kw_only=True)
class Spec:
    """All that a learner is told about a task. Sequences are stored as tuples.

    Observations are vectors of `state_dim` floats and actions are vectors of `action_dim` floats.
    A discrete action is an integer between its bounds.

    Attributes:
        state_dim: Length of the (joint) observation.
        action_low: Lower bound of each action dimension.
        action_high: Upper bound of each action dimension, inclusive.
        trial_steps: Steps in a trial, unless it terminates earlier.
        angles: Observation dimensions that are angles in radians.
        exogenous: Observation dimensions that the system does not produce, such as set-points and
            measured disturbances. Plans assume that they keep their current values.
        state_low: Lower limit of each observation dimension; −inf or empty for none.
        state_high: Upper limit of each observation dimension; inf or empty for none.
        max_action_change: The maximum difference between consecutive actions, per dimension.
        discrete: Whether actions are integers.
        terminates: Whether an episode can terminate, as opposed to being truncated.
        seats: In a team task, the number of action dimensions of each agent, in order.
        companion_seats: The same for the other agents, if the task can report their actions.
        companion_low: Lower bounds of the companions' concatenated actions; may be −inf.
        companion_high: Their upper bounds; may be inf.
        state_sizes: In a tabular task, the number of values (from 0) of each state dimension.
        supports_set_state: Whether the simulator can be set to any state, which probes require.
        goal: A goal state, if the task defines one. Only `PaperCPT` reads it.
    """

    state_dim: int
    action_low: Any
    action_high: Any
    trial_steps: int
    angles: Any = ()
    exogenous: Any = ()
    state_low: Any = ()
    state_high: Any = ()
    max_action_change: Any = ()
    discrete: bool = False
    terminates: bool = False
    seats: Any = ()
    companion_seats: Any = ()
    companion_low: Any = ()
    companion_high: Any = ()
    state_sizes: Any = ()
    supports_set_state: bool = False
    goal: Any = ()

    def __post_init__(self) -> None:
        # Python scalars and tuples keep a spec hashable and serializable for any input type.
        for name in ("state_dim", "trial_steps"):
            object.__setattr__(self, name, validate_integer(name, getattr(self, name)))
        for name in ("discrete", "terminates", "supports_set_state"):
            object.__setattr__(self, name, bool(getattr(self, name)))
        for name in (*_FLOAT_FIELDS, *_INDEX_FIELDS):
            values = np.ravel(() if getattr(self, name) is None else getattr(self, name))
            convert = float if name in _FLOAT_FIELDS else int
            object.__setattr__(self, name, tuple(map(convert, values)))
        self._validate_actions()
        self._validate_observations()

    def _validate_actions(self) -> None:
        low, high, change = self.action_low, self.action_high, self.max_action_change
        if not low or len(low) != len(high):
            raise ValueError(
                f"action_low and action_high must have the same length, at least 1, got {low} "
                f"and {high}"
            )
        if not all(map(math.isfinite, low + high)):
            raise ValueError(f"the action space is unbounded ({low} to {high}): give finite bounds")
        if np.greater(low, high).any():
            raise ValueError(f"action_low {low} exceeds action_high {high}")
        if change and (self.discrete or len(change) != len(low) or not all(c > 0 for c in change)):
            raise ValueError(
                f"max_action_change requires continuous actions and {len(low)} positive values, "
                f"got {change} with discrete={self.discrete}"
            )
        if self.seats and sum(self.seats) != len(low):
            raise ValueError(f"seats {self.seats} must sum to action_dim={len(low)}")
        if not len(self.companion_low) == len(self.companion_high) == self.companion_dim:
            raise ValueError(
                f"companion_low and companion_high must have sum(companion_seats)="
                f"{self.companion_dim} values, got {self.companion_low} and {self.companion_high}"
            )

    def _validate_observations(self) -> None:
        for name in ("angles", "exogenous"):
            if not set(indices := getattr(self, name)) <= set(range(self.state_dim)):
                raise ValueError(f"{name} {indices} must be from 0 to {self.state_dim - 1}")
        if len(set(self.exogenous)) == self.state_dim:
            raise ValueError(f"exogenous {self.exogenous} leaves no dimension to control")
        for name in ("state_low", "state_high"):
            if len(limits := getattr(self, name)) not in (0, self.state_dim):
                raise ValueError(
                    f"{name} must have state_dim={self.state_dim} values (use inf for no limit), "
                    f"got {limits}"
                )
        if not np.less(*self.state_limits).all():
            raise ValueError(
                f"state_low {self.state_low} must be below state_high {self.state_high}"
            )

    @property
    def action_dim(self) -> int:
        return len(self.action_low)

    @property
    def companion_dim(self) -> int:
        return sum(self.companion_seats)

    @property
    def agent_count(self) -> int:
        """The agents of the task, companions included."""
        return max(len(self.seats), 1) + len(self.companion_seats)

    @property
    def state_limits(self) -> tuple[np.ndarray, np.ndarray]:
        """The lower and upper limits (state_dim,), infinite where there is none."""
        unlimited = (math.inf,) * self.state_dim
        low = np.array(self.state_low) if self.state_low else -np.array(unlimited)
        return low, np.array(self.state_high or unlimited)

    @property
    def has_state_limits(self) -> bool:
        return bool(np.isfinite(self.state_limits).any())

    @property
    def neutral_action(self) -> np.ndarray:
        """The valid action (action_dim,) nearest to zero, assumed to precede an episode."""
        return np.clip(0.0, self.action_low, self.action_high)

    def get_action_slice(self, agent: int) -> slice:
        """The dimensions of the joint action that belong to one agent of a team."""
        sizes = self.seats or (self.action_dim,)
        if not 0 <= agent < len(sizes):
            raise ValueError(f"agent must be from 0 to {len(sizes) - 1}, got {agent}")
        return slice(sum(sizes[:agent]), sum(sizes[: agent + 1]))

    def get_agent_spec(self, agent: int) -> Self:
        """The task for one agent of a team. The other agents become its companions, in order."""
        own = self.get_action_slice(agent)
        low, high = self.action_low, self.action_high
        return dataclasses.replace(
            self,
            action_low=low[own],
            action_high=high[own],
            max_action_change=self.max_action_change[own],
            seats=(),
            companion_seats=self.seats[:agent] + self.seats[agent + 1 :],
            companion_low=low[: own.start] + low[own.stop :],
            companion_high=high[: own.start] + high[own.stop :],
        )

    def sample_action(self, key: Array) -> Array:
        """An action (action_dim,) from the uniform distribution over the action space."""
        low, high = jnp.array(self.action_low), jnp.array(self.action_high)
        fraction = jax.random.uniform(key, low.shape)
        if self.discrete:
            return low + jnp.floor(fraction * (high - low + 1))
        return low + fraction * (high - low)

    def constrain_action(self, action: Array, previous_action: Array) -> Array:
        """The nearest action (action_dim,) within the bounds and `max_action_change`."""
        if self.max_action_change:
            # The margin keeps the difference within the limit after rounding.
            change = jnp.array(self.max_action_change) * (1 - 1e-12)
            action = jnp.clip(action, previous_action - change, previous_action + change)
        return jnp.clip(action, jnp.array(self.action_low), jnp.array(self.action_high))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Transitions:
    """Steps in chronological order. Rows that are not `valid` are padding and may hold NaN."""

    obs: Array  # (n, state_dim)
    action: Array  # (n, action_dim)
    reward: Array  # (n,)
    next_obs: Array  # (n, state_dim)
    terminated: Array  # (n,) bool; false at a time limit
    trial: Array  # (n,) int: the trial or logged episode, from 1; its rows are consecutive steps
    valid: Array  # (n,) bool
    companion_action: Array | None = None  # (n, companion_dim), if the learner observes actions


class StepContext(NamedTuple):
    """The inputs of one action."""

    obs: Array  # (state_dim,)
    step: Array  # () int, from 0 in each episode
    previous_action: Array  # (action_dim,) as applied; at step 0 the baseline or neutral action
    baseline_action: Array | None = None  # (action_dim,) of a safe policy, if the user gave one


def validate_integer(name: str, value: Any, minimum: int = 1) -> int:
    """`value` as a Python int. Raises a ValueError unless it is an integer, at least `minimum`."""
    if not isinstance(value, numbers.Integral) or isinstance(value, bool) or int(value) < minimum:
        raise ValueError(f"{name} must be an integer, at least {minimum}, got {value!r}")
    return int(value)


def wrap_angle(angle: Array) -> Array:
    """The equivalent angle in [−π, π)."""
    return angle - 2 * jnp.pi * jnp.floor(angle / (2 * jnp.pi) + 0.5)
