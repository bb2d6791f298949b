"""One update of a record from transitions that the trial loop did not collect."""

import dataclasses
from typing import Any

import jax
import numpy as np

from jaxmarl_gp.buffer import get_capacity, pack, select_rows
from jaxmarl_gp.io.record import SCORES, Record
from jaxmarl_gp.protocols import Learner
from jaxmarl_gp.training import resources
from jaxmarl_gp.training.evaluation import count_violations
from jaxmarl_gp.training.fingerprint import LearnerScope, to_arrays
from jaxmarl_gp.training.prng import make_root_key
from jaxmarl_gp.training.update import (
    FAILURE_CAUSES,
    compress_state,
    format_results,
    get_learned_steps,
    init_learner,
    restore_state,
    update_learner,
)
from jaxmarl_gp.types import Spec, Status, Transitions


class LearningError(RuntimeError):
    """An update failed. The data and the last good policy are unchanged."""


def update_record(learner: Learner, spec: Spec, record: Record, min_rows: int = 0) -> Record:
    """The record after one update on its transitions, in a buffer of at least `min_rows` rows."""
    with LearnerScope(learner, spec)():
        state = load_state(learner, spec, record)
        return apply_update(learner, spec, record, state, min_rows)[0]


def load_state(learner: Learner, spec: Spec, record: Record) -> Any:
    """The learner's state for a record, which may not have started. Needs a `LearnerScope`."""
    if record.trials:
        return restore_state(spec, to_arrays(learner), record)
    return init_learner(spec, to_arrays(learner), make_root_key(record.seed))


def apply_update(
    learner: Learner, spec: Spec, record: Record, state: Any, min_rows: int = 0
) -> tuple[Record, Any]:
    """The record and the learner's state after one update. Needs a `LearnerScope`."""
    data: Any = record.transitions
    start = len(data.valid) - (record.env_steps - get_learned_steps(record))
    new_rows = select_rows(data, slice(start, None))
    given = data if learner.keeps_history else new_rows
    size = get_capacity(max(min_rows, len(given.valid)))
    resources.validate_update_memory(learner, spec, size)
    root_key, counts = make_root_key(record.seed), np.array([record.trials + 1, record.env_steps])
    state, info = update_learner(
        spec, to_arrays(learner), state, pack(given, size), root_key, tuple(counts)
    )
    row = jax.device_get(info)
    if status := Status(int(row["status"])):
        raise LearningError(f"learning failed: {FAILURE_CAUSES[status]}")
    row |= dict.fromkeys(SCORES, np.nan)
    row |= {"env_steps": record.env_steps, "train_return": _get_mean_return(data, start, None)}
    if spec.has_state_limits:
        earlier = np.nan_to_num(record.results.get("violations", [0])[-1])
        row["violations"] = earlier + count_violations(spec, new_rows)
    if start and data.trial[start - 1] == data.trial[start] and "train_return" in record.results:
        # The previous update came in the middle of a trial, whose return was not yet complete.
        count = np.diff(record.results["env_steps"], prepend=0)[-1]
        returns = [
            *record.results["train_return"][:-1],
            _get_mean_return(data, start - count, start),
        ]
        record = dataclasses.replace(
            record, results=record.results | {"train_return": np.array(returns)}
        )
    memory = compress_state(learner, state)
    return record.append_results(format_results(learner, row), memory=memory), state


def _get_mean_return(data: Transitions, start: int, stop: int | None) -> float:
    """The mean return of the trials whose last row is from `start` to before `stop`, or NaN."""
    last_rows = np.flatnonzero(np.diff(data.trial, append=-1))
    returns = np.add.reduceat(data.reward, np.append(0, last_rows[:-1] + 1))
    selected = returns[(last_rows >= start) & (last_rows < (stop or np.inf))]
    return float(selected.mean()) if len(selected) else np.nan
