"""The stored data of one seed, and the results table of many seeds."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from jaxmarl_gp.types import Status, Transitions

SCORES = ("eval_return", "success_rate", "steps_to_goal", "solved")
COLUMNS = ("seed", "trial", "env_steps", *SCORES, "status")


@dataclasses.dataclass(frozen=True)
class Record:
    """A seed after its last successful trial, in NumPy. `Record(seed)` has not started.

    Attributes:
        results: Columns (trials,) of numbers or strings, `env_steps` among them.
        env_steps: All steps so far, including those of a failed trial.
        status: If it is not OK, the next trial failed, and `cause` says why. INSUFFICIENT_DATA
            describes the last trial instead, whose policy is kept.
        memory: The learner's state, after `compress_state` if the learner defines it.
        transitions: The valid rows of the learner's last input, and any collected since.
        model: A migrated run's dynamics, whose `get_model(spec, agent)` overrides the learner's.
    """

    seed: int
    results: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
    env_steps: int = 0
    status: Status = Status.OK
    cause: str = ""
    memory: Any = None
    transitions: Transitions | None = None
    model: Any = None

    @property
    def trials(self) -> int:
        return len(self.results.get("env_steps", ()))

    def count_remaining(self, trials: int, max_steps: int | None = None) -> int:
        """The trials still to run; 0 after a failure, or once `max_steps` is reached."""
        exhausted = max_steps is not None and self.env_steps >= max_steps
        return 0 if exhausted or self.status != Status.OK else max(trials - self.trials, 0)

    def append_results(self, rows: Mapping[str, ArrayLike], **changes: Any) -> Self:
        """The record after more trials, given their scalars or columns and the changed fields."""
        columns = {name: np.atleast_1d(values) for name, values in rows.items()}
        results = _concatenate_columns([self.results, columns])
        superseded: dict[str, Any] = {"model": None, "status": Status.OK, "cause": ""}
        return dataclasses.replace(self, results=results, **superseded | changes)

    def drop_arrays(self) -> Self:
        """The record with only its results and status."""
        return dataclasses.replace(self, memory=None, transitions=None, model=None)


def tabulate_results(records: Iterable[Record], trials: int) -> pd.DataFrame:
    """A row for each seed and trial. A failed seed has rows up to `trials`, so it is counted."""
    blocks = []
    for record in records:
        done = {**record.results, "trial": np.arange(1, record.trials + 1), "status": "ok"}
        if record.status == Status.INSUFFICIENT_DATA and record.trials:
            done["status"] = np.array(["ok"] * (record.trials - 1) + [record.status.name.lower()])
        blocks.append({"seed": record.seed, **done})
        if record.status != Status.OK:
            failed = {"trial": np.arange(record.trials + 1, trials + 1), "solved": 0.0}
            status = {"env_steps": record.env_steps, "status": record.status.name.lower()}
            blocks.append({"seed": record.seed, **failed, **status})
    table = pd.DataFrame(_concatenate_columns(blocks))
    table = table.reindex(columns=[*COLUMNS, *sorted(set(table.columns) - set(COLUMNS))])
    return table.sort_values(["seed", "trial"], ignore_index=True)


def summarize_results(results: pd.DataFrame) -> pd.DataFrame:
    """A row for each trial. A failed seed counts as unsolved and as having the worst return."""
    ok = results.status == "ok"
    by_trial = results.assign(
        failed=~ok,
        env_steps=results.env_steps.where(ok),
        eval_return=results.eval_return.where(ok, -np.inf),
    ).groupby("trial")
    return pd.DataFrame(
        {
            "seeds": by_trial.size(),
            "failed": by_trial.failed.sum(),
            "env_steps": by_trial.env_steps.median(),
            # NaN marks a trial that was not evaluated, or a task with no success criterion.
            "solved": by_trial.solved.mean(skipna=False),
            "median_return": by_trial.eval_return.median(skipna=False),
            "median_steps_to_goal": by_trial.steps_to_goal.median(),
        }
    )


def _concatenate_columns(blocks: Iterable[Mapping[str, Any]]) -> dict[str, np.ndarray]:
    """Join blocks of rows. Scalars are broadcast, and a missing column is NaN or empty strings."""
    sized = [(b, n) for b in blocks if (n := np.size(b.get("trial", b.get("env_steps", ()))))]
    examples = {name: values for block, _ in sized for name, values in block.items()}
    columns = {}
    for name, example in examples.items():
        missing = "" if np.asarray(example).dtype.kind == "U" else np.nan
        columns[name] = np.concatenate([np.full(n, b.get(name, missing)) for b, n in sized])
    return columns
