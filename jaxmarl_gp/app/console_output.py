"""A command's output on the terminal, and the figure in a run's directory."""

import os
import shlex
import sys
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from jaxmarl_gp.experiments.sweep import Sweep
from jaxmarl_gp.io import atomic_write
from jaxmarl_gp.io.record import SCORES, summarize_results
from jaxmarl_gp.training.load import StoredRun
from jaxmarl_gp.training.run import Run

MAX_ROWS = 20
FIGURE_FILE = "learning-curve.png"
FORMATS = {
    "solved": "{:.0%}",
    "success_rate": "{:.0%}",
    "env_steps": "{:,.0f}",
    "steps_to_goal": "{:.1f}",
    "median_steps_to_goal": "{:.1f}",
}


def print_table(table: pd.DataFrame) -> None:
    """Print the columns that hold anything."""
    formats = {name: template.format for name, template in FORMATS.items()}
    options = {"formatters": formats, "float_format": "{:#,.4g}".format, "na_rep": "-"}
    if len(table):
        table = table.dropna(axis=1, how="all").map(_escape_string)
        print(table.to_string(index=False, **options))


def print_run(run: StoredRun) -> None:
    """Print up to `MAX_ROWS` trials, or the result at `max_steps`, and save the learning curve."""
    summary = run.summary().dropna(subset="median_return").reset_index()
    rows = np.linspace(0, len(summary) - 1, min(len(summary), MAX_ROWS)).round()
    print_table(_summarize_last_rows(run) if run.max_steps else summary.iloc[rows])
    _print_failures(run)
    sys.stdout.flush()  # matplotlib takes a moment to load
    from jaxmarl_gp.app.plots import learning_curves

    if (run.results.status == "ok").any():
        figure = learning_curves({run.name: run.results}, statistic=np.median)
        with atomic_write.open_atomic(run.directory.path / FIGURE_FILE) as file:
            figure.savefig(file, format="png", dpi=130)
    _print_directory(run.directory.path)


def print_evaluation(run: Run, scores: pd.DataFrame) -> None:
    """Each seed if they are few, then all of them together."""
    if len(scores) <= MAX_ROWS:
        print_table(scores[["seed", "trial", *SCORES[:3], "status"]])
        print()
    print_table(summarize_results(scores.assign(trial=0)))
    _print_failures(run)
    if run.unfinished:
        print(f"Unfinished seeds: {len(run.unfinished)} of {len(run.seeds)}", file=sys.stderr)


def print_sweep(sweep: Sweep, directory: Path) -> None:
    """The last trial of each run."""
    finished = {name: run for name, run in sweep.runs.items() if name not in sweep.errors}
    if finished:
        last = {name: _summarize_last_rows(run) for name, run in finished.items()}
        print_table(pd.concat(last, names=["run"]).reset_index("run"))
    for name, run in sweep.runs.items():
        _print_failures(run, f" in {name}")
    if sweep.errors:
        print(f"Failed runs: {len(sweep.errors)} of {len(sweep.runs)}", file=sys.stderr)
    _print_directory(directory)


def _summarize_last_rows(run: Run) -> pd.DataFrame:
    """One row for all seeds, which may have reached `max_steps` in different trials."""
    last = run.results.groupby("seed").tail(1)
    return summarize_results(last.assign(trial=last.trial.max())).reset_index()


def _print_failures(run: Run, where: str = "") -> None:
    if len(failures := run.failures):
        print(
            f"Failed seeds{_escape_string(where)}: {len(failures)} of {len(run.seeds)}",
            file=sys.stderr,
        )
    for seed, trial, _, cause in failures.head(MAX_ROWS).itertuples(index=False):
        print(f"  seed {seed}, trial {trial}: {_escape_string(cause)}", file=sys.stderr)


def _print_directory(directory: Path) -> None:
    path = os.path.relpath(directory) if directory.is_relative_to(Path.cwd()) else str(directory)
    path = _escape_string(path)
    print(f"Saved in {path}. For a full page: jaxmarl-gp report {shlex.quote(path)}")


def _escape_string(value: Any) -> Any:
    """Names and causes come from files, so their control characters must not reach a terminal."""
    return atomic_write.escape_controls(value) if isinstance(value, str) else value
