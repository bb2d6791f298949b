"""The contract between a learner and the trial loop, which feeds it from a simulator or a log."""

import abc
import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple, Protocol, runtime_checkable

from jax import Array

from jaxmarl_gp.types import Spec, StepContext, Transitions

# Scalars that become columns of results.csv. The entry "status", if present, is a `Status`.
Info = dict[str, Array]


def static(default: Any) -> Any:
    """A dataclass field that determines shapes or control flow, so each value is compiled."""
    return dataclasses.field(default=default, metadata={"static": True})


def validate_ranges(settings: Any, **ranges: tuple[float, float]) -> None:
    """Raise a ValueError unless each named attribute is None or within its inclusive range."""
    for name, (low, high) in ranges.items():
        if (value := getattr(settings, name)) is not None and not low <= value <= high:
            raise ValueError(f"{name} must be from {low:g} to {high:g}, got {value}")


class Learner(abc.ABC):
    """Frozen hyperparameters with pure methods, each written for one seed.

    A learner is a dataclass registered as a pytree: its leaves can be traced and batched, and its
    other fields are `static`. Subclasses implement `init`, `update` and `act`. The state has the
    same structure and shapes after `init` and after every `update`.

    Attributes:
        algorithm_version: Stored with a run. `train` never appends trials of another version.
        keeps_history: Whether `update` receives all transitions, or only those since the last one.
        compiles_stages: Whether `update` consists of separately jitted stages. The trial loop then
            calls it without `jit`, so a larger buffer recompiles only the stages that read it.
    """

    algorithm_version: ClassVar[int] = 1
    keeps_history: ClassVar[bool] = True
    compiles_stages: ClassVar[bool] = False

    def specialize(self, spec: Spec) -> "Learner":
        """The learner that runs on this task, such as a `Team`. Idempotent, and called first.

        Raises:
            ValueError: If a concrete hyperparameter is out of range or the task is unsupported.
        """
        return self

    @abc.abstractmethod
    def init(self, spec: Spec, key: Array) -> Any:
        """The state before any data, from which `act` can already explore."""

    @abc.abstractmethod
    def update(self, spec: Spec, state: Any, data: Transitions, key: Array) -> tuple[Any, Info]:
        """Learn from the valid rows of `data`, which come first."""

    def init_carry(self, spec: Spec, state: Any) -> Any:
        """What `act` passes from step to step, as at the start of an episode."""
        return ()

    @abc.abstractmethod
    def act(
        self, spec: Spec, state: Any, carry: Any, context: StepContext, key: Array, *, explore: Any
    ) -> tuple[Array, Any]:
        """The action (action_dim,) and the next carry.

        `explore` is a bool, possibly traced. If it is false the action is greedy and independent
        of `key`. The key is the same at every step of a trial, so that noise can be correlated in
        time. The state may be updated between two steps, while the carry persists.
        """


# Optional capabilities. A learner has one by defining its methods.


@runtime_checkable
class ModelBased(Protocol):
    def get_model(self, spec: Spec, state: Any, agent: int | None = None) -> Any:
        """The dynamics model, with `predict`, `rollout` and `simulate`."""


@runtime_checkable
class HistoryDependent(Protocol):
    def requires_history(self, spec: Spec, state: Any) -> bool:
        """Whether the greedy action depends on earlier observations or actions."""


@runtime_checkable
class Incremental(Protocol):
    def get_update_steps(self, spec: Spec, prior_steps: int) -> tuple[int, ...]:
        """The steps of a trial before which to update too, given the steps of earlier trials."""


@runtime_checkable
class Compressible(Protocol):
    def compress_state(self, state: Any) -> Any:
        """The state for storage, without what `restore_state` can recompute."""

    def restore_state(self, spec: Spec, compressed: Any, data: Transitions) -> Any:
        """The exact original state, from the valid rows that the learner has seen."""


@runtime_checkable
class Labeled(Protocol):
    def get_labels(self) -> Mapping[str, tuple[str, ...]]:
        """For entries of `Info` that are integer codes, the names that results.csv shows."""


@runtime_checkable
class MemoryEstimating(Protocol):
    def estimate_memory(self, spec: Spec, row_count: int) -> int:
        """The approximate working memory of one update in bytes, for sizing batches."""


class Probes(NamedTuple):
    """State-action pairs to simulate for one step. Each valid one counts as an environment step."""

    obs: Array  # (p, state_dim)
    action: Array  # (p, action_dim)
    valid: Array  # (p,) bool


@runtime_checkable
class Probing(Protocol):
    """Used only if `spec.supports_set_state`. `update` receives the episode, then the probes."""

    runs_episode: ClassVar[bool]  # whether an episode precedes the probes

    def select_probes(
        self, spec: Spec, state: Any, episode: Transitions | None, key: Array
    ) -> tuple[Any, Probes]:
        """The new state and this trial's probes."""
