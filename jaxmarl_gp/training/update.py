"""A learner's `init` and `update`, and the conversions of its state to and from a `Record`."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxmarl_gp.buffer import pack
from jaxmarl_gp.control_flow import strip_weak_types
from jaxmarl_gp.gp.precision import is_traced
from jaxmarl_gp.io.record import Record
from jaxmarl_gp.protocols import Compressible, Incremental, Labeled, Learner
from jaxmarl_gp.training.prng import PrngStream, derive_key
from jaxmarl_gp.types import Spec, Status, Transitions

FAILURE_CAUSES = {
    Status.NON_FINITE_DATA: "an observation, action or reward was NaN or infinite",
    Status.FIT_FAILED: "the model could not be fitted",
    Status.PLAN_FAILED: "planning gave no finite values",
    Status.INSUFFICIENT_DATA: "the data cannot support a policy",
}


def _jit_unless_staged(function: Any) -> Any:
    """Jit `function(spec, learner, ...)`, unless the learner `compiles_stages` untraced."""

    @functools.wraps(function)
    def typed(*arguments: Any) -> Any:
        return strip_weak_types(function(*arguments))

    jitted = jax.jit(typed, static_argnums=0)

    @functools.wraps(function)
    def call(spec: Spec, learner: Learner, *arguments: Any) -> Any:
        if learner.compiles_stages and not is_traced((learner, arguments)):
            return function(spec, learner, *jax.device_put(arguments))
        return jitted(spec, learner, *arguments)

    return call


@_jit_unless_staged
def init_learner(spec: Spec, learner: Learner, root_key: Any) -> Any:
    """The learner's state before any data."""
    return learner.init(spec, derive_key(root_key, np.int64(PrngStream.INIT), np.int64(0)))


@_jit_unless_staged
def update_learner(
    spec: Spec, learner: Learner, state: Any, data: Transitions, root_key: Any, counts: Any
) -> tuple[Any, dict[str, Any]]:
    """The next state, and diagnostics that include "status". `counts` is (trial, env_steps)."""
    # Keyed by steps, an update draws alike whether a simulator, an agent or a log gave the data.
    index = counts[learner.keeps_history or isinstance(learner, Incremental)]
    key = derive_key(root_key, np.int64(PrngStream.UPDATE), index)
    state, info = learner.update(spec, state, data, key)
    return state, {"status": np.int64(Status.OK), **info}


@_jit_unless_staged
def _restore_state(spec: Spec, learner: Any, compressed: Any, data: Transitions) -> Any:
    return learner.restore_state(spec, compressed, data)


def compress_state(learner: Learner, state: Any) -> Any:
    """The state as `Record.memory` stores it, in NumPy."""
    compressible = isinstance(learner, Compressible)
    return jax.device_get(learner.compress_state(state) if compressible else state)  # type: ignore[attr-defined]


def restore_state(spec: Spec, learner: Learner, record: Record) -> Any:
    """The learner's state after the record's last successful update."""
    if not isinstance(learner, Compressible):
        return jax.device_put(record.memory)
    data: Any = record.transitions
    unseen_count = record.env_steps - get_learned_steps(record)
    seen = np.arange(len(data.valid)) < len(data.valid) - unseen_count
    return _restore_state(spec, learner, record.memory, pack(dataclasses.replace(data, valid=seen)))


def get_learned_steps(record: Record) -> int:
    """The environment steps at the record's last successful update."""
    return int(record.results.get("env_steps", [0])[-1])


def format_results(learner: Learner, rows: Mapping[str, Any]) -> dict[str, Any]:
    """The columns as a record stores them: codes become labels, and flags become numbers."""
    labels = learner.get_labels() if isinstance(learner, Labeled) else {}
    return {
        name: np.array(labels[name])[np.asarray(column, int)] if name in labels else 1 * column
        for name, column in rows.items()
        if name not in ("seed", "trial", "status")
    }
