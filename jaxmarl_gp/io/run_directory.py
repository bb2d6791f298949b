"""A run on disk: run.json holds the request, and seeds/N.npz holds everything of seed N.

results.csv is derived from the seed files, so a crash cannot lose or duplicate a row.
"""

import dataclasses
import functools
import logging
import zipfile
from collections.abc import Collection
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pandas as pd

from jaxmarl_gp.io import atomic_write, named_arrays
from jaxmarl_gp.io.atomic_write import CorruptFileError, DirectoryConflictError, wrap_parse_errors
from jaxmarl_gp.io.metadata import FORMAT, Metadata, get_library_versions, read_metadata
from jaxmarl_gp.io.migrations.estimates import has_version_2_estimates, migrate_estimates
from jaxmarl_gp.io.migrations.plans import migrate_outward_flags
from jaxmarl_gp.io.migrations.states import migrate_history, migrate_record, migrate_state
from jaxmarl_gp.io.named_arrays import NamedArrays
from jaxmarl_gp.io.record import Record
from jaxmarl_gp.io.reward_samples import find_reward_difference, sample_reward
from jaxmarl_gp.io.serialization import find_difference, find_reward
from jaxmarl_gp.protocols import Compressible, Learner
from jaxmarl_gp.types import Spec, Status, Transitions

RUN_FILE, RESULTS_FILE, SEEDS_DIRECTORY = "run.json", "results.csv", "seeds"
RECOVERY_HINT = ": train into this directory to redo that seed, or move the file to open the others"


class RunDirectory:
    """Reads and writes one run. A writer holds `atomic_write.lock_directory`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._template_cache: tuple[Any, Any, Any] = None, None, None

    def read_metadata(self) -> Metadata:
        if not (self.path / RUN_FILE).exists():
            raise ValueError(f"{self.path} holds no run: it has no {RUN_FILE}")
        return read_metadata(self.path / RUN_FILE)

    def write_metadata(self, metadata: Metadata) -> None:
        self.path.mkdir(exist_ok=True)
        atomic_write.write_json(self.path / RUN_FILE, metadata)
        atomic_write.make_subdirectory(self.path / SEEDS_DIRECTORY)

    def write_results(self, results: pd.DataFrame) -> None:
        atomic_write.write_csv(self.path / RESULTS_FILE, results)

    def list_seeds(self) -> list[int]:
        files = (self.path / SEEDS_DIRECTORY).glob("*.npz")
        return sorted(int(file.stem) for file in files if file.stem.isdecimal())

    def get_seed_file(self, seed: int) -> Path:
        return self.path / SEEDS_DIRECTORY / f"{seed}.npz"

    def write_record(self, record: Record, learner: Learner) -> None:
        arrays = named_arrays.flatten_tree(record.memory, "state")
        arrays |= named_arrays.flatten_tree(record.transitions, "transitions")
        arrays |= sample_reward(find_reward(learner), record.transitions)
        columns = [*record.results]
        if columns:  # one member, so that the results of thousands of seeds open quickly
            dtype = [(name, column.dtype) for name, column in record.results.items()]
            arrays["results"] = np.rec.fromarrays([*record.results.values()], dtype)
        index = {"format": FORMAT, "env_steps": int(record.env_steps), "columns": columns}
        index |= {"status": Status(record.status).name, "cause": record.cause}
        named_arrays.write_archive(self.get_seed_file(record.seed), index, arrays)

    def read_results(self, seed: int) -> Record:
        """A seed's record with only its results and status."""
        return self._read_seed_file(seed, only=["results"])[0]

    def read_record(
        self, seed: int, learner: Any = None, spec: Any = None, reads_state: bool = True
    ) -> Record:
        """A seed's record as stored or, given the learner and the spec, ready to continue from.

        Only the latter has a `memory`, unless `reads_state` is false or the state does not migrate.
        """
        record, arrays = self._read_seed_file(seed)
        if learner is None or not record.trials:
            return record
        with wrap_parse_errors(self.get_seed_file(seed), RECOVERY_HINT):
            if any(name.startswith("policy") for name in arrays):  # format 1
                record = migrate_history(record, arrays) if learner.keeps_history else record
                arrays = migrate_state(arrays, spec)
            if not reads_state:
                return record
            arrays = migrate_outward_flags(arrays)
            return dataclasses.replace(record, memory=self._decode_state(learner, spec, arrays))

    def read_version_2_models(self, seed: int, initial_state: Any) -> Any:
        """`initial_state` with the models that algorithm version 2 stored, or else None."""
        arrays = self._read_seed_file(seed)[1]
        if not has_version_2_estimates(arrays):
            return None
        with wrap_parse_errors(self.get_seed_file(seed), RECOVERY_HINT):
            arrays = migrate_estimates(arrays, named_arrays.flatten_tree(initial_state, "state"))
            return named_arrays.unflatten_tree(initial_state, arrays, "state")

    def find_reward_difference(self, seed: int, learner: Learner) -> str:
        """How the learner's reward function differs from the one that trained a seed, if at all."""
        return find_reward_difference(find_reward(learner), self._read_seed_file(seed)[1])

    def validate_unused(self) -> None:
        for name in (RUN_FILE, RESULTS_FILE, SEEDS_DIRECTORY, atomic_write.SWEEP_FILE):
            if (self.path / name).exists():
                raise self.make_conflict_error(f"already holds {name}")

    def make_conflict_error(self, reason: str, hint: str = "") -> DirectoryConflictError:
        return DirectoryConflictError(f"{self.path} {reason}: {hint}choose another directory")

    def resume(self, metadata: Metadata, learner: Learner) -> dict[int, Record]:
        """The results of the stored seeds, if the run that `metadata` requests extends this one.

        Every checksum is verified, and a corrupt seed file is renamed so that its seed restarts.
        The stored library versions are added to `metadata`.

        Raises:
            DirectoryConflictError: If the directory holds anything else.
        """
        if not self._match_settings(metadata, requires_version=True):
            return {}
        records = {seed: self._verify_seed(seed) for seed in self.list_seeds()}
        started = [seed for seed, record in records.items() if record.trials]
        if started and (difference := self.find_reward_difference(started[0], learner)):
            raise self.make_conflict_error(f"holds another run ({difference})")
        first, last = metadata["seeds"]
        trials = max((r.trials + (r.status != Status.OK) for r in records.values()), default=0)
        if records and (min(records) < first or max(records) > last or trials > metadata["trials"]):
            extent = f"holds seeds {min(records)} to {max(records)} and {trials} trials"
            raise self.make_conflict_error(extent, "ask for at least those, or ")
        return records

    def overwrite(self, metadata: Metadata, record: Record, learner: Learner) -> None:
        """Write a run of one seed, replacing an earlier save only if none of its steps is lost."""
        if stored := self._match_settings(metadata, requires_version=False):
            if stored["seeds"] != metadata["seeds"]:
                raise self.make_conflict_error("holds seeds {} to {}".format(*stored["seeds"]))
            self._verify_seed(record.seed)
            saved = self.read_record(record.seed).transitions
            if saved and not _starts_with(record.transitions, saved):
                raise self.make_conflict_error("holds steps that this agent lacks")
        self.write_metadata(stored | metadata)
        self.write_record(record, learner)

    def _match_settings(self, metadata: Metadata, requires_version: bool) -> Metadata:
        """The stored metadata, if its settings are the same; empty if no run has started."""
        if not (self.path / RUN_FILE).exists():
            self.validate_unused()
            return {}
        stored = self.read_metadata()
        if "error" in stored and not self.list_seeds():  # the user is correcting the settings
            return {}
        old, new = stored["algorithm_version"], metadata["algorithm_version"]
        is_same_type = stored["learner"].get("type") == metadata["learner"].get("type")
        if requires_version and is_same_type and old != new:
            raise self.make_conflict_error(
                f"holds trials of algorithm_version {old!r}, and this learner has {new}",
                "mg.load and mg.Agent.load still open it, but to train, ",
            )
        for part in ("learner", "env", "spec", "max_steps"):
            if difference := find_difference(stored[part], metadata[part], part):
                difference = atomic_write.escape_controls(difference)
                raise self.make_conflict_error(f"holds another run ({difference})")
        current = get_library_versions()
        metadata["versions"] = [*(old for old in stored["versions"] if old != current), current]
        return stored

    def _verify_seed(self, seed: int) -> Record:
        try:
            return self.read_record(seed).drop_arrays()
        except CorruptFileError:
            file = self.get_seed_file(seed)
            atomic_write.replace_file(file, backup := file.with_suffix(".damaged"))
            message = "%s is corrupt: it is kept as %s, and seed %d restarts"
            logging.getLogger(__name__).warning(message, file, backup.name, seed)
            return Record(seed)

    def _read_seed_file(
        self, seed: int, only: Collection[str] | None = None
    ) -> tuple[Record, NamedArrays]:
        """The record without its `memory`, and the file's arrays."""
        if not (file := self.get_seed_file(seed)).exists():
            return Record(seed), {}
        with file.open("rb") as opened, wrap_parse_errors(file, RECOVERY_HINT):
            index, arrays = named_arrays.read_archive(zipfile.ZipFile(opened), only)
            results = {name: arrays["results"][name] for name in index["columns"]}
            status, cause = Status[index["status"]], str(index["cause"])
            record = Record(seed, results, int(index["env_steps"]), status, cause)
            if fields := named_arrays.get_subtree(arrays, "transitions"):
                data = Transitions(**fields) if "obs" in fields else None
                record = dataclasses.replace(record, transitions=data)
            return record if "format" in index else migrate_record(record, arrays), arrays

    def _decode_state(self, learner: Learner, spec: Spec, arrays: NamedArrays) -> Any:
        if self._template_cache[0] is not learner or self._template_cache[1] != spec:
            self._template_cache = learner, spec, _build_state_template(learner, spec)
        try:
            return named_arrays.unflatten_tree(self._template_cache[2], arrays, "state")
        except ValueError:
            if spec.supports_set_state:
                raise
        # An `Agent` that started from a simulator's run keeps the shapes that its state had there.
        template = _build_state_template(
            learner, dataclasses.replace(spec, supports_set_state=True)
        )
        return named_arrays.unflatten_tree(template, arrays, "state")


def _build_state_template(learner: Learner, spec: Spec) -> Any:
    """The structure, shapes and dtypes of a stored state."""

    def init_stored_state() -> Any:
        state = learner.init(spec, jax.random.key(0, impl="threefry2x32"))
        return learner.compress_state(state) if isinstance(learner, Compressible) else state

    with jax.enable_x64(True):
        return jax.eval_shape(init_stored_state)


def _starts_with(data: Transitions | None, prefix: Transitions) -> bool:
    is_equal = functools.partial(np.array_equal, equal_nan=True)
    return data is not None and jax.tree.all(
        jax.tree.map(lambda rows, start: is_equal(rows[: len(start)], start), data, prefix)
    )
