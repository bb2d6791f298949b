"""Open a run from its directory."""

import dataclasses
import functools
import os
import re
from pathlib import Path
from typing import Any

from jaxmarl_gp.buffer import select_rows
from jaxmarl_gp.envs.base import Task
from jaxmarl_gp.envs.registry import make
from jaxmarl_gp.io import atomic_write, serialization
from jaxmarl_gp.io.metadata import get_algorithm_version
from jaxmarl_gp.io.record import Record
from jaxmarl_gp.io.run_directory import RUN_FILE, RunDirectory
from jaxmarl_gp.io.serialization import ExternalCodeError
from jaxmarl_gp.objective import RewardFunction
from jaxmarl_gp.protocols import Learner
from jaxmarl_gp.training.fingerprint import to_arrays
from jaxmarl_gp.training.prng import make_root_key
from jaxmarl_gp.training.record_update import update_record
from jaxmarl_gp.training.run import Run
from jaxmarl_gp.training.update import compress_state, get_learned_steps, init_learner
from jaxmarl_gp.types import Transitions

# Environments that an installed library looks up by name, so that no file causes an import.
REGISTERED_ENV_NAME = re.compile(r"(gymnasium|gymnax|jaxmarl):[\w./-]+")


def load(
    directory: str | os.PathLike[str],
    *,
    reward: RewardFunction | None = None,
    learner: Learner | None = None,
    env: Task | None = None,
) -> "StoredRun":
    """The run that `train` or `fit` wrote, finished or not. Code named in a file is never loaded.

    Args:
        directory: The run's directory.
        reward: Your own reward function, if the learner was given one. Policies require it.
        learner: The learner, if it contains your own class, model, planner or prior mean.
        env: The environment, if it is your own. Only `episodes` and `evaluate` require it.

    Raises:
        ValueError: If `reward` or `learner` is not the one that the run was trained with.
    """
    run = StoredRun(RunDirectory(Path(directory).absolute()), reward, learner, env)
    if (reward is not None or learner is not None) and (difference := run.find_difference()):
        raise ValueError(
            f"{directory} was trained with another learner or reward ({difference}): to plan "
            "again from its data, call mg.load(directory).replan(learner)"
        )
    return run


class StoredRun(Run):
    """A run whose states and transitions stay on disk until they are requested.

    Attributes:
        directory: Its `RunDirectory`.
        metadata: The contents of run.json, in the current format.
    """

    def __init__(
        self,
        directory: RunDirectory,
        reward: RewardFunction | None = None,
        learner: Learner | None = None,
        env: Task | None = None,
        records: dict[int, Record] | None = None,
    ) -> None:
        self.directory, self.metadata = directory, directory.read_metadata()
        self.trials, self.max_steps = self.metadata["trials"], self.metadata["max_steps"]
        self.spec, self._reward = self._decode("spec"), reward
        first, last = self.metadata["seeds"]
        stored = set(directory.list_seeds())
        self._records = records or {
            seed: directory.read_results(seed) if seed in stored else Record(seed)
            for seed in range(first, last + 1)
        }
        self._replanned_states: dict[int, Any] = {}
        if learner is not None:
            self.learner = learner.specialize(self.spec)
        if env is not None:
            self.env = env

    @property
    def name(self) -> str:
        """The name that the run was given, or else that of its directory."""
        return str(self.metadata.get("name") or self.directory.path.resolve().name)

    @functools.cached_property
    def learner(self) -> Learner:  # type: ignore[override]
        learner = self._decode("learner", self._reward)
        with atomic_write.wrap_parse_errors(self.directory.path / RUN_FILE):
            return learner.specialize(self.spec)

    @functools.cached_property
    def env(self) -> Task | None:  # type: ignore[override]
        try:
            return self._decode("env")
        except ExternalCodeError:
            if not REGISTERED_ENV_NAME.fullmatch(name := str(self.metadata.get("env_name"))):
                return None
        settings = self.metadata.get("settings", {})
        return make(name, **{k[4:]: value for k, value in settings.items() if k.startswith("env.")})

    def record(self, seed: int) -> Record:
        seed, learner = super().record(seed).seed, self.learner
        is_current = self.metadata["algorithm_version"] == get_algorithm_version(learner)
        # Without the history, an earlier version's state is all there is to continue from.
        reads_state = is_current or not learner.keeps_history
        record = self.directory.read_record(seed, learner, self.spec, reads_state)
        if record.trials and record.memory is None:
            record = dataclasses.replace(record, memory=self._replan_state(record))
        return record

    def transitions(self, seed: int) -> Transitions:
        """As for any run, but without requiring the learner."""
        data = self.directory.read_record(super().record(seed).seed).transitions
        if data is None:
            raise ValueError(f"seed {seed} has no transitions")
        return data

    def model(self, seed: int, agent: int | None = None) -> Any:
        record = self.directory.read_record(super().record(seed).seed)
        if record.model:
            return record.model.get_model(self.spec, agent)
        learner: Any = self.learner
        if self.metadata["algorithm_version"] != get_algorithm_version(learner):
            with self._scope():
                initial = init_learner(self.spec, to_arrays(learner), make_root_key(seed))
                if memory := self.directory.read_version_2_models(
                    seed, compress_state(learner, initial)
                ):
                    state = self._restore_state(dataclasses.replace(record, memory=memory))
                    return learner.get_model(self.spec, state, agent)
        return super().model(seed, agent)

    def save(self, out: str | os.PathLike[str], **notes: Any) -> None:
        """Copy the run to an unused directory, in the format and version that it has."""
        target = RunDirectory(Path(out))
        with atomic_write.lock_directory(target.path):
            target.validate_unused()
            target.write_metadata(atomic_write.read_json(self.directory.path / RUN_FILE) | notes)
            for seed in self.directory.list_seeds():
                with atomic_write.open_atomic(target.get_seed_file(seed)) as file:
                    file.write(self.directory.get_seed_file(seed).read_bytes())
            target.write_results(self.results)

    def find_difference(self) -> str:
        """How the supplied learner or reward differs from the stored one; empty if it does not."""
        if self._reward is not None and serialization.find_reward(self.learner) is not self._reward:
            return "it was not given this reward function"
        given = serialization.encode_settings(self.learner)
        if difference := serialization.find_difference(self.metadata["learner"], given, "learner"):
            return atomic_write.escape_controls(difference)
        started = (seed for seed in self.seeds if self._records[seed].trials)
        seed = next(started, self.seeds[0])
        return self.directory.find_reward_difference(seed, self.learner)

    def _replan_state(self, record: Record) -> Any:
        """The current algorithm's state for a seed that an earlier version trained."""
        if record.seed not in self._replanned_states:
            # Rows after the last update are those of a failed trial, or not yet learned from.
            data: Any = record.transitions
            new_count = record.env_steps - get_learned_steps(record)
            data = select_rows(data, slice(len(data.valid) - new_count))
            start = Record(record.seed, env_steps=len(data.valid), transitions=data)
            updated = update_record(self.learner, self.spec, start)
            self._replanned_states[record.seed] = updated.memory
        return self._replanned_states[record.seed]

    def _decode(self, part: str, reward: RewardFunction | None = None) -> Any:
        with atomic_write.wrap_parse_errors(self.directory.path / RUN_FILE):
            try:
                return serialization.decode_settings(self.metadata[part], reward)
            except ExternalCodeError as error:
                name = str(error)
        raise ExternalCodeError(
            f"{self.directory.path} needs your own {name}, and code named in a file is never "
            "loaded: pass it to mg.load as reward= or learner=, or to the command as "
            "--set reward=MODULE:FUNCTION or --learner MODULE:FACTORY"
        )
