"""A grid of runs in one directory, which can be stopped, resumed and extended."""

import json
import logging
import os
import tomllib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxmarl_gp.experiments.parameter_grid import expand_grids, get_directory_name
from jaxmarl_gp.io import atomic_write
from jaxmarl_gp.io.metadata import FORMAT
from jaxmarl_gp.io.run_directory import RESULTS_FILE, RunDirectory
from jaxmarl_gp.training.run import Run
from jaxmarl_gp.training.run_config import Job
from jaxmarl_gp.training.seed_batch import split_into_batches
from jaxmarl_gp.training.train import run_pending_batches

Plan = str | os.PathLike[str] | Mapping[str, Any]


class Sweep(NamedTuple):
    """The outcome of a sweep, with its runs by name."""

    runs: dict[str, Run]
    results: pd.DataFrame  # of all runs, after columns for the name, the task and each setting
    errors: dict[str, str]  # what stopped a whole run; failed seeds are in the results


def sweep(
    plan: Plan,
    out: str | os.PathLike[str],
    *,
    scheduler: str | None = None,
    chunk: int | None = None,
    progress: bool = False,
    command: str = "",
) -> Sweep:
    """Train every run of a grid, or whatever of it `out` does not hold yet.

    Args:
        plan: A TOML file, or a dictionary with the same keys. It is validated before any training.
        out: The sweep's directory, which gets a directory for each run.
        scheduler: The address of a Dask scheduler whose workers are to do the training.
        chunk: The batch size, in seeds; by default what suits the device.
        progress: Whether to show progress on standard error.
        command: What reproduces the sweep, for its report.
    """
    root, (table, source) = Path(out).absolute(), _read_plan(plan)
    jobs = expand_grids(table)
    for job in jobs:
        job.directory = RunDirectory(root / get_directory_name(job, job.notes["grid"]))
    batches = split_into_batches(jobs, chunk, local=scheduler is None)
    names = [job.directory.path.name for job in jobs if job.directory]
    command = command or f"mg.sweep({str(plan) if source else table!r}, {str(out)!r})"
    with atomic_write.lock_directory(root):
        _validate_same_sweep(root, names)
        for job in jobs:
            job.notes |= {"command": command, "sweep_file": source}
            job.resume()
        atomic_write.write_json(root / atomic_write.SWEEP_FILE, {"format": FORMAT, "runs": names})
        try:
            run_pending_batches(jobs, batches, scheduler, progress)
        finally:
            results = _combine_results(jobs)
            atomic_write.write_csv(root / RESULTS_FILE, results)
    errors = {job.notes["name"]: job.error_message for job in jobs if job.error}
    for name, error in errors.items():
        logging.getLogger(__name__).warning(
            "the run %r failed: %s", name, atomic_write.escape_controls(error)
        )
    return Sweep({job.notes["name"]: job.open_run() for job in jobs}, results, errors)


def describe_sweep(plan: Plan, chunk: int | None = None, local: bool = True) -> pd.DataFrame:
    """The runs of a sweep, each with its batch size, estimated memory and compiled program."""
    jobs = expand_grids(_read_plan(plan)[0])
    sizes = {batch.job.program_key: batch.size for batch in split_into_batches(jobs, chunk, local)}
    return pd.DataFrame(
        {
            "run": job.notes["name"],
            "env": job.notes["env_name"],
            "seeds": len(job.seeds),
            "trials": job.schedule.trials,
            "program": list(sizes).index(job.program_key) + 1,
            "chunk": sizes[job.program_key],
            "MB_a_chunk": sizes[job.program_key] * job.working_bytes / 1e6,
        }
        for job in jobs
    )


def list_run_directories(directory: Path) -> list[Path]:
    """The runs of a sweep's directory, or else the directory itself."""
    if not (file := directory / atomic_write.SWEEP_FILE).exists():
        return [directory]
    listed = atomic_write.read_json(file)
    with atomic_write.wrap_parse_errors(file):
        return [directory / Path(name).name for name in listed["runs"]]


def _read_plan(plan: Plan) -> tuple[Mapping[str, Any], str]:
    if isinstance(plan, Mapping):
        return json.loads(json.dumps(plan, default=_convert_to_json)), ""
    try:
        source = Path(plan).read_text("utf-8-sig")
        return tomllib.loads(source), source
    except ValueError as error:
        raise ValueError(f"{plan} is not TOML: {error}") from error


def _convert_to_json(value: Any) -> Any:
    if isinstance(value, range | np.ndarray | np.generic):
        return np.asarray(value).tolist()
    raise ValueError(f"a plan holds only strings, numbers, lists and dictionaries, got {value!r}")


def _validate_same_sweep(root: Path, names: Sequence[str]) -> None:
    if not (root / atomic_write.SWEEP_FILE).exists():
        return RunDirectory(root).validate_unused()
    for directory in list_run_directories(root):
        if directory.name not in names and RunDirectory(directory).list_seeds():
            name = RunDirectory(directory).read_metadata()["name"]
            raise ValueError(
                f"{root} holds another sweep, with the run {name!r}: "
                "keep that run in the grid, or choose another directory"
            )
    return None


def _combine_results(jobs: Sequence[Job]) -> pd.DataFrame:
    labels = pd.DataFrame(
        {"run": job.notes["name"], "env": job.notes["env_name"]}
        | {"learner": job.notes["learner_name"]}
        | {
            f"set.{key}": str(value) if isinstance(value, list | tuple) else value
            for key, value in job.notes["settings"].items()
        }
        for job in jobs
    )
    tables = {i: table for i, job in enumerate(jobs) if len(table := job.tabulate_results())}
    rows = pd.concat(tables or {0: jobs[0].tabulate_results()}).droplevel(1)
    return labels.join(rows, how="inner").reset_index(drop=True)
