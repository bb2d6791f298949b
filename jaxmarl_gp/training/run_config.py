"""A request for seeds and trials of one learner on one task, and its progress."""

import dataclasses
import functools
from collections.abc import Hashable
from typing import Any

import jax
import numpy as np
import pandas as pd

from jaxmarl_gp.buffer import get_capacity
from jaxmarl_gp.envs.base import HostEnvironment, Task
from jaxmarl_gp.io.metadata import build_metadata, get_library_versions
from jaxmarl_gp.io.record import Record, tabulate_results
from jaxmarl_gp.io.run_directory import RunDirectory
from jaxmarl_gp.protocols import Learner
from jaxmarl_gp.training.batch_runner import Schedule
from jaxmarl_gp.training.fingerprint import Workload
from jaxmarl_gp.training.load import StoredRun
from jaxmarl_gp.training.replay import find_replay_difference
from jaxmarl_gp.training.resources import estimate_update_memory
from jaxmarl_gp.training.trial import count_trial_rows, specialize_learner
from jaxmarl_gp.types import validate_integer

SEED_LIMIT = 2**32


@dataclasses.dataclass(eq=False)
class Job:
    """Validated on construction. With a directory, only its results are kept in memory."""

    learner: Learner
    env: Task
    schedule: Schedule
    seed_count: int = 8
    first_seed: int = 0
    directory: RunDirectory | None = None
    notes: dict[str, Any] = dataclasses.field(default_factory=dict)  # for run.json

    def __post_init__(self) -> None:
        self.learner = specialize_learner(self.learner, self.env)
        try:
            hash(self.env)
        except TypeError as error:
            raise ValueError(f"the environment must be frozen and hashable: {error}") from error
        first = validate_integer("first_seed", self.first_seed, 0)
        self.seeds = range(first, first + validate_integer("seeds", self.seed_count))
        if self.seeds.stop > SEED_LIMIT:
            raise ValueError(f"seeds must stay below {SEED_LIMIT}, got {self.seeds[-1]}")
        self.workload = Workload(self.env, self.learner)
        self.records: dict[int, Record] = {}
        self.error: Exception | None = None  # what stopped the whole job

    @property
    def program_key(self) -> Hashable:
        """Jobs for which this is equal share their compiled programs and their batches."""
        leaves, structure = jax.tree.flatten(self.learner)
        types = tuple((np.shape(leaf), np.asarray(leaf).dtype) for leaf in leaves)
        return self.env, structure, types, self.schedule

    @property
    def is_batchable(self) -> bool:
        return not isinstance(self.env, HostEnvironment)

    @functools.cached_property
    def max_rows(self) -> int:
        """The size of the largest buffer."""
        row_count = count_trial_rows(self.learner, self.env.spec)
        if not self.learner.keeps_history:
            return row_count
        return get_capacity(min(self.schedule.trials * row_count, self.schedule.step_budget))

    @property
    def working_bytes(self) -> int:
        """The approximate memory of a seed while it trains."""
        row_count = self.max_rows + self.env.eval_episodes * self.env.eval_steps
        update_bytes = estimate_update_memory(self.learner, self.env.spec, self.max_rows)
        return update_bytes + row_count * self._row_bytes

    @property
    def result_bytes(self) -> int:
        """The approximate memory of the finished run: with a directory, only its results."""
        data_bytes = 0 if self.directory else 4 * self.max_rows * self._row_bytes
        trials = min(self.schedule.trials, self.schedule.step_budget)
        return len(self.seeds) * (4000 + 500 * trials + data_bytes)

    @property
    def _row_bytes(self) -> int:
        return 8 * (2 * self.env.spec.state_dim + self.env.spec.action_dim + 3)

    @property
    def error_message(self) -> str:
        return f"{type(self.error).__name__}: {self.error}"

    def resume(self) -> None:
        """Read the results that the directory holds, if any. Raises if they are another run's."""
        self.records = {seed: Record(seed) for seed in self.seeds}
        if not (directory := self.directory):
            return
        extent = self.seeds, self.schedule.trials, self.schedule.max_steps
        notes = self.notes | self._describe_learner_code()
        self._metadata = build_metadata(self.learner, self.env.spec, self.env, *extent, **notes)
        stored = directory.resume(self._metadata, self.learner)
        if started := [seed for seed, record in stored.items() if record.trials]:
            old, new = (m.get("learner_code") for m in (directory.read_metadata(), self._metadata))
            if old and new and old["compiler"] == new["compiler"] and old != new:
                raise directory.make_conflict_error(
                    "holds another run (the learner's code differs)"
                )
            records = (directory.read_record(seed) for seed in started)
            if difference := find_replay_difference(self.workload, records):
                raise directory.make_conflict_error(f"holds another run ({difference})")
        self.records |= stored

    def write_metadata(self) -> None:
        if self.directory:
            error = {"error": self.error_message} if self.error else {}
            self.directory.write_metadata(self._metadata | error)

    def load_record(self, seed: int) -> Record:
        """A seed's record, with its arrays if it has trials left."""
        record = self.records[seed]
        if self.directory and record.trials and self.schedule.count_remaining(record):
            return self.directory.read_record(seed, self.learner, self.env.spec)
        return record

    def save_record(self, record: Record) -> None:
        old = self.records[record.seed]
        if (old.trials, old.status) != (record.trials, record.status):
            if self.directory:
                self.directory.write_record(record, self.learner)
            self.records[record.seed] = record.drop_arrays() if self.directory else record

    def tabulate_results(self) -> pd.DataFrame:
        return tabulate_results(self.records.values(), self.schedule.trials)

    def open_run(self) -> StoredRun:
        """What the directory holds so far."""
        assert self.directory
        return StoredRun(self.directory, None, self.learner, self.env, self.records)

    def _describe_learner_code(self) -> dict[str, Any]:
        """The hash of the user's learner, model or planner. It is comparable for one compiler."""
        scope = self.workload.scope
        if scope.only_rewards or not isinstance(scope.digest, str):
            return {}
        compiler = f"{jax.default_backend()} {get_library_versions()}"
        return {"learner_code": {"digest": scope.digest, "compiler": compiler}}
