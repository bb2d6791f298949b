"""The outcome of training: results, and each seed's policy, model and transitions."""

import dataclasses
import functools
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pandas as pd

from jaxmarl_gp.buffer import concatenate, is_finite_row, make_empty, select_rows
from jaxmarl_gp.envs.base import Task
from jaxmarl_gp.io.atomic_write import lock_directory
from jaxmarl_gp.io.host_resources import get_host_memory, validate_memory
from jaxmarl_gp.io.metadata import build_metadata
from jaxmarl_gp.io.record import Record, summarize_results, tabulate_results
from jaxmarl_gp.io.run_directory import RunDirectory
from jaxmarl_gp.protocols import Learner, ModelBased
from jaxmarl_gp.training import evaluation
from jaxmarl_gp.training.batch_runner import extend_record, index_tree
from jaxmarl_gp.training.fingerprint import LearnerScope, StaticTask, to_arrays
from jaxmarl_gp.training.policy import Policy
from jaxmarl_gp.training.prng import make_root_key
from jaxmarl_gp.training.record_update import update_record
from jaxmarl_gp.training.trial import TrialState
from jaxmarl_gp.training.update import restore_state
from jaxmarl_gp.types import Spec, Status, Transitions, validate_integer


class Run:
    """The seeds of one learner on one task. `seed` is always a seed's own number, not an index.

    Attributes:
        learner: The settings that were trained.
        spec: The task's specification.
        env: The task, if there was one: a policy fitted to logs has none.
        trials: The number of trials that was requested.
        max_steps: The budget of environment steps of each seed, if any.
    """

    def __init__(
        self,
        learner: Learner,
        spec: Spec,
        records: Mapping[int, Record],
        trials: int = 1,
        env: Task | None = None,
        max_steps: int | None = None,
    ) -> None:
        self.learner, self.spec, self.env = learner, spec, env
        self.trials, self.max_steps, self._records = trials, max_steps, records

    @staticmethod
    def from_state(learner: Learner, env: Task, state: TrialState, metrics: Any) -> "Run":
        """The run that a function from `make_train` returned, for one key or an array of them.

        Seeds count from 0, in row-major order. Policies use the hyperparameters of `learner`.
        """
        learner, (state, metrics) = learner.specialize(env.spec), jax.device_get((state, metrics))
        records = {}
        for seed, index in enumerate(np.ndindex(np.shape(state.status))):
            with jax.enable_x64(True):
                outputs = index_tree((state, metrics), index)
                records[seed] = extend_record(learner, Record(seed), *outputs)
        return Run(learner, env.spec, records, metrics["status"].shape[-1], env)

    @property
    def seeds(self) -> list[int]:
        return sorted(self._records)

    @functools.cached_property
    def results(self) -> pd.DataFrame:
        """A row for each seed and trial, as in results.csv."""
        return tabulate_results(self._records.values(), self.trials)

    @property
    def failures(self) -> pd.DataFrame:
        """The seed, trial, status and cause of each failure."""
        rows = [
            # With insufficient data the last trial finished, and its policy is kept.
            (
                seed,
                record.trials + (status != Status.INSUFFICIENT_DATA),
                status.name.lower(),
                record.cause,
            )
            for seed, record in self._records.items()
            if (status := record.status) != Status.OK
        ]
        return pd.DataFrame(sorted(rows), columns=["seed", "trial", "status", "cause"])

    @property
    def unfinished(self) -> list[int]:
        """The seeds that have trials left, because the run was stopped or is in progress."""
        extent = self.trials, self.max_steps
        return [seed for seed in self.seeds if self._records[seed].count_remaining(*extent)]

    def summary(self) -> pd.DataFrame:
        """A row for each trial. A failed seed counts as unsolved and as having the worst return."""
        return summarize_results(self.results)

    def record(self, seed: int) -> Record:
        """All that is stored of a seed. Its `memory` is the learner's compressed state."""
        if seed not in self._records:
            raise ValueError(f"no seed {seed}: this run has {self.seeds[0]} to {self.seeds[-1]}")
        return self._records[seed]

    def ready(self, seed: int) -> Any:
        """The learner's state after the seed's last successful trial, in NumPy."""
        return jax.device_get(self._restore_state(self.record(seed)))

    def policy(self, seed: int, agent: int | None = None) -> Policy:
        """The greedy policy, of the whole team or of one agent."""
        state = self._restore_state(self.record(seed))
        return Policy(self.learner, self.spec, state, agent, self._scope)

    def model(self, seed: int, agent: int | None = None) -> Any:
        """The dynamics model, with `predict`, `rollout` and `simulate`."""
        if (record := self.record(seed)).model is not None:
            return record.model.get_model(self.spec, agent)
        if not isinstance(self.learner, ModelBased):
            raise ValueError(f"{type(self.learner).__name__} learns no dynamics model")
        with self._scope():
            return self.learner.get_model(self.spec, self._restore_state(record), agent)

    def transitions(self, seed: int) -> Transitions:
        """Every transition, or those of the last trial if the learner keeps no history."""
        if (transitions := self.record(seed).transitions) is None:
            raise ValueError(f"seed {seed} has no transitions")
        return transitions

    def episodes(self, seed: int, count: int | None = None, env: Task | None = None) -> Transitions:
        """Greedy episodes (count, eval_steps, ...), by default those of the last evaluation."""
        task, count = self._prepare_evaluation(env, count)
        row_bytes = sum(column.nbytes for column in jax.tree.leaves(make_empty(task.spec, 1)))
        needed = 2 * count * task.env.eval_steps * row_bytes
        validate_memory(f"{count:,} episodes", needed, get_host_memory(), "use fewer")
        with self._scope():
            arguments = self._get_evaluation_arguments(seed)
            batches = [
                jax.device_get(evaluation.run_episodes(task, *arguments, indices))
                for indices in evaluation.split_episodes(task, count)
            ]
        return select_rows(concatenate(*batches), slice(count))

    def evaluate(self, episodes: int | None = None, env: Task | None = None) -> pd.DataFrame:
        """Evaluate each seed's last policy again, on more episodes or in another environment."""
        task, count = self._prepare_evaluation(env, episodes)
        table = self.results.groupby("seed").tail(1).set_index("seed")
        for seed in table.index[table.status.isin(["ok", "insufficient_data"])]:
            with self._scope():
                arguments = self._get_evaluation_arguments(seed)
                scores = jax.device_get(evaluation.evaluate_policy(task, *arguments, count))
            table.loc[seed, list(scores)] = np.array(list(scores.values()))
            if np.isnan(scores["eval_return"]):
                table.loc[seed, ["solved", "status"]] = 0.0, Status.NON_FINITE_DATA.name.lower()
        return table.reset_index()

    def replan(self, learner: Learner) -> "Run":
        """A run that `learner`, with another reward or settings, learns from these transitions."""
        spec = dataclasses.replace(self.spec, supports_set_state=False)
        learner, records = learner.specialize(spec), {}
        for seed in self.seeds:
            data = self.transitions(seed)
            data = select_rows(data, is_finite_row(data))
            record = Record(seed, env_steps=len(data.valid), transitions=data)
            records[seed] = update_record(learner, spec, record)
        return Run(learner, spec, records, env=self.env)

    def save(self, out: str | os.PathLike[str], **notes: Any) -> None:
        """Write the run to an unused directory. Notes, such as `command`, go in run.json."""
        directory, extent = RunDirectory(Path(out)), (self.seeds, self.trials, self.max_steps)
        metadata = build_metadata(self.learner, self.spec, self.env, *extent, **notes)
        with lock_directory(directory.path):
            directory.validate_unused()
            directory.write_metadata(metadata)
            for seed in self.seeds:
                directory.write_record(self.record(seed), self.learner)
            directory.write_results(self.results)

    @functools.cached_property
    def _scope(self) -> LearnerScope:
        return LearnerScope(self.learner, self.spec)

    def _restore_state(self, record: Record) -> Any:
        if not record.trials:
            cause = record.cause or "it finished no trial"
            raise ValueError(f"seed {record.seed} has no policy: {cause}")
        with self._scope():
            return restore_state(self.spec, to_arrays(self.learner), record)

    def _get_evaluation_arguments(self, seed: int) -> tuple[Learner, Any, np.ndarray, np.int64]:
        record = self.record(seed)
        state, trial = self._restore_state(record), np.int64(record.trials)
        return jax.device_put(to_arrays(self.learner)), state, make_root_key(seed), trial

    def _prepare_evaluation(self, env: Task | None, count: int | None) -> tuple[StaticTask, int]:
        if (env := env or self.env) is None:
            raise ValueError("this run does not hold its environment: pass one as `env`")
        actual, expected = [(spec.state_dim, spec.action_dim) for spec in (env.spec, self.spec)]
        if actual != expected:
            raise ValueError(
                f"the policy needs (state, action) sizes {expected}, and the task has {actual}"
            )
        count = env.eval_episodes if count is None else validate_integer("episodes", count)
        return StaticTask(env, self.learner, self.spec), count
