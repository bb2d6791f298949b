"""Advance a batch of seeds through their trials. Threads and Dask workers both run this."""

import dataclasses
import functools
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jaxmarl_gp.buffer import get_capacity, is_finite_row, pack, select_rows
from jaxmarl_gp.io.record import Record
from jaxmarl_gp.protocols import Learner
from jaxmarl_gp.training.fingerprint import StaticTask, to_arrays
from jaxmarl_gp.training.host_rollout import SimulatorError
from jaxmarl_gp.training.prng import make_root_key
from jaxmarl_gp.training.trial import (
    UNLIMITED_STEPS,
    TrialRequest,
    TrialState,
    advance_seed,
    count_trial_rows,
    get_update_steps,
    init_state,
)
from jaxmarl_gp.training.update import FAILURE_CAUSES, compress_state, format_results, restore_state
from jaxmarl_gp.types import Status, validate_integer


@dataclasses.dataclass(frozen=True)
class Schedule:
    """How long each seed trains, and after which trials it is evaluated.

    Attributes:
        trials: The maximum number of trials.
        max_steps: The maximum number of environment steps, if any.
        evaluate_after: The trials to evaluate. If None, every `evaluate_every`-th and the last.
    """

    trials: int
    max_steps: int | None = None
    evaluate_after: Collection[int] | None = None
    evaluate_every: int = 1

    def __post_init__(self) -> None:
        for name in ("trials", "evaluate_every", *["max_steps"] * (self.max_steps is not None)):
            object.__setattr__(self, name, validate_integer(name, getattr(self, name)))
        if (trials := self.evaluate_after) is not None:
            if not isinstance(trials, range):  # which may be too long to expand
                trials = frozenset(trials)
            for trial in (*trials[:1], *trials[-1:]) if isinstance(trials, range) else trials:
                validate_integer("a trial to evaluate after", trial)
            object.__setattr__(self, "evaluate_after", trials)

    @property
    def step_budget(self) -> int:
        return self.max_steps or UNLIMITED_STEPS

    def is_evaluated(self, trial: int) -> bool:
        if self.evaluate_after is None:
            return trial % self.evaluate_every == 0 or trial == self.trials
        return trial in self.evaluate_after

    def count_remaining(self, record: Record) -> int:
        """The trials that a seed has left."""
        return record.count_remaining(self.trials, self.max_steps)


class BatchRunner:
    """Seeds that share compiled programs. Their learners may differ, but only in their leaves.

    A seed keeps its index, and the batch its size, whichever seeds are finished or further on, so a
    resume repeats the arithmetic of an uninterrupted run. Use it inside a `LearnerScope`.
    """

    def __init__(
        self,
        task: StaticTask,
        learners: Sequence[Learner],
        records: Sequence[Record],
        batch_size: int,
        schedule: Schedule,
    ) -> None:
        self._task, self._learners, self._schedule = task, learners, schedule
        self._records, self._batch_size = list(records), batch_size
        self._rows: list[tuple[np.ndarray, dict[str, Any]]] = []  # not yet in the records
        self._state: Any = None  # without a batch axis if batch_size is 1

    def run_trials(self) -> Iterator[int]:
        """Train to the end. After each trial, yield by how much the remaining trials fell."""
        task, schedule, size = self._task, self._schedule, self._batch_size
        # A short batch is padded with finished copies of its first seed.
        indices = [index if index < len(self._records) else 0 for index in range(size)]
        records = [self._records[index] for index in indices]
        remaining = np.array([schedule.count_remaining(record) for record in records])
        remaining[len(self._records) :] = 0
        learners = [self._learners[index] for index in indices]
        learner = jax.device_put(self._stack([to_arrays(learner) for learner in learners]))
        root_keys = np.stack([make_root_key(record.seed) for record in records])
        trials = np.array([record.trials for record in records])
        steps = np.array([record.env_steps for record in records])
        max_steps = schedule.step_budget
        trial_rows = count_trial_rows(learners[0], task.spec)
        self._load_states(learner, records, root_keys, remaining > 0, trial_rows)
        while (active := remaining > 0).any():
            # In a batch the schedule is nominal, so that it equals that of `make_train`.
            prior_steps = steps if size == 1 else trials * task.spec.trial_steps
            trials = trials + active
            pairs = zip(learners, prior_steps.tolist(), strict=True)
            request = TrialRequest(
                root_keys,
                trials,
                np.stack([get_update_steps(own, task.spec, prior) for own, prior in pairs]),
                np.array([schedule.is_evaluated(trial) for trial in trials.tolist()]),
                np.where(active, max_steps, 0),
            )
            if size > 1 and learner.keeps_history:
                self._grow_buffers(get_capacity(min(steps.max() + trial_rows, max_steps)))
            try:
                row = self._run_trial(learner, request)
            except SimulatorError as error:
                failure: Any = {"status": Status.ENVIRONMENT_ERROR, "cause": str(error)}
                self._records = [dataclasses.replace(self.flush_records()[0], **failure)]
                yield int(remaining.sum())
                return
            self._rows.append((active, row))
            steps, finished = row["env_steps"], row["status"] != Status.OK
            progress = np.where(finished | (steps >= max_steps), remaining, active)
            remaining = remaining - progress
            yield int(progress.sum())

    def flush_records(self) -> list[Record]:
        """Bring the records up to date. It costs time for each seed, so not after every trial."""
        if self._rows:
            active, rows = np.stack([mask for mask, _ in self._rows]), [r for _, r in self._rows]
            # A trial that failed before its update has no diagnostics.
            columns = {k: np.stack([row.get(k, v) for row in rows]) for k, v in rows[0].items()}
            states, self._rows = jax.device_get(self._state), []
            for i in np.flatnonzero(active.any(0)).tolist():
                state = states if self._batch_size == 1 else index_tree(states, i)
                own = {name: column[active[:, i], i] for name, column in columns.items()}
                self._records[i] = extend_record(self._learners[i], self._records[i], state, own)
        return list(self._records)

    def _run_trial(self, learner: Learner, request: TrialRequest) -> dict[str, np.ndarray]:
        if self._batch_size == 1:
            self._state, row = advance_seed(
                self._task, learner, index_tree(request, 0), self._state
            )
        else:
            self._state, row = _advance_batch(self._task, learner, request, self._state)
        return {name: np.atleast_1d(value) for name, value in row.items()}

    def _load_states(
        self, learner: Learner, records: list[Record], root_keys: Any, active: Any, trial_rows: int
    ) -> None:
        task, alone = self._task, self._batch_size == 1
        resumed = [i for i in np.flatnonzero(active).tolist() if records[i].trials]
        size = trial_rows
        if learner.keeps_history:
            size = get_capacity(max((records[i].env_steps for i in resumed), default=0))
        if alone:
            self._state = init_state(task, learner, root_keys[0], size)
        else:
            self._state = _init_batch(task, learner, root_keys, size)
        if not resumed:
            return
        initial = jax.device_get(self._state)
        states = [initial if alone else index_tree(initial, i) for i in range(self._batch_size)]
        for i in resumed:
            record: Any = records[i]
            restored = restore_state(task.spec, to_arrays(self._learners[i]), record)
            if not alone:  # a seed that trained alone may have omitted the parts that it never used
                restored = jax.tree.map(
                    lambda stored, default: default if stored is None else stored,
                    restored,
                    states[i].learner_state,
                    is_leaf=lambda part: part is None,
                )
            counts = record.env_steps, record.results.get("violations", [0])[-1], Status.OK
            states[i] = TrialState(restored, pack(record.transitions, size), *map(np.int64, counts))
        self._state = self._stack(states)

    def _grow_buffers(self, size: int) -> None:
        if (extra := size - self._state.data.valid.shape[1]) > 0:

            def pad(column: Any) -> np.ndarray:
                return np.pad(column, [(0, 0), (0, extra), (0, 0)][: column.ndim])

            self._state = self._state._replace(data=jax.tree.map(pad, self._state.data))

    def _stack(self, trees: Sequence[Any]) -> Any:
        return trees[0] if len(trees) == 1 else jax.tree.map(lambda *x: np.stack(x), *trees)


def index_tree(tree: Any, index: Any) -> Any:
    """`leaf[index]` of every leaf."""
    return jax.tree.map(lambda leaf: leaf[index], tree)


def extend_record(
    learner: Learner, record: Record, state: TrialState, rows: dict[str, np.ndarray]
) -> Record:
    """The record after more trials, from their rows (n,) and the NumPy state after the last."""
    status, succeeded = Status(int(state.status)), rows["status"] == Status.OK
    cause = FAILURE_CAUSES.get(status, "")
    if status == Status.NON_FINITE_DATA and is_finite_row(state.data).all():
        cause += " in evaluation"
    if succeeded.any():
        results = format_results(learner, index_tree(rows, succeeded))
        memory = compress_state(learner, state.learner_state)
        record = record.append_results(results, memory=memory)
    return dataclasses.replace(
        record,
        env_steps=int(state.env_steps),
        status=status,
        cause=cause,
        transitions=select_rows(state.data, state.data.valid),
    )


def _map_seeds(function: Any, *batched: Any) -> Any:
    if jax.default_backend() != "cpu":
        return jax.vmap(function)(*batched)
    # On a CPU a loop is as fast as a vmap, and no seed repeats the slowest one's iterations.
    return jax.lax.map(lambda arguments: function(*arguments), batched)


@functools.partial(jax.jit, static_argnums=(0, 3))
def _init_batch(task: StaticTask, learner: Learner, root_keys: Any, buffer_size: int) -> TrialState:
    init = functools.partial(init_state, task, buffer_size=buffer_size)
    return _map_seeds(init, learner, root_keys)


@functools.partial(jax.jit, static_argnums=0)
def _advance_batch(task: StaticTask, *batched: Any) -> tuple[TrialState, dict[str, Any]]:
    return _map_seeds(functools.partial(advance_seed, task), *batched)
