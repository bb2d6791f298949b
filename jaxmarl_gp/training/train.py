"""Train many seeds of a learner on a task."""

import contextlib
import itertools
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from jaxmarl_gp.envs.base import Task
from jaxmarl_gp.io.atomic_write import DirectoryConflictError, lock_directory
from jaxmarl_gp.io.run_directory import RunDirectory
from jaxmarl_gp.protocols import Learner
from jaxmarl_gp.training import cluster
from jaxmarl_gp.training.batch_runner import Schedule
from jaxmarl_gp.training.executors import run_locally
from jaxmarl_gp.training.progress import open_progress_bar
from jaxmarl_gp.training.run import Run
from jaxmarl_gp.training.run_config import Job
from jaxmarl_gp.training.seed_batch import SeedBatch, split_into_batches


def train(
    learner: Learner,
    env: Task,
    *,
    trials: int = 5,
    seeds: int = 8,
    first_seed: int = 0,
    max_steps: int | None = None,
    out: str | os.PathLike[str] | None = None,
    evaluate_after: Iterable[int] | None = None,
    chunk: int | None = None,
    scheduler: str | None = None,
    progress: bool = False,
) -> Run:
    """Train each seed for some trials. A seed that fails is marked, and the others continue.

    Args:
        learner: Such as `CPT()`.
        env: A JAX or a host environment.
        trials: The number of trials of each seed.
        seeds: The number of seeds, counting up from `first_seed`.
        first_seed: The first seed.
        max_steps: A budget of environment steps for each seed. The trial that reaches it is
            truncated there, is always evaluated, and is the last.
        out: A directory to save to as trials finish. If it holds this run, training resumes.
        evaluate_after: The trials after which the policy is evaluated; by default all.
        chunk: The batch size, in seeds; by default what suits the device.
        scheduler: The address of a Dask scheduler whose workers are to do the training.
        progress: Whether to show progress on standard error.
    """
    job = Job(learner, env, Schedule(trials, max_steps, evaluate_after), seeds, first_seed)  # type: ignore[arg-type]
    counts = f"trials={trials}, seeds={seeds}, first_seed={first_seed}, max_steps={max_steps}"
    job.notes["command"] = f"mg.train({learner!r}, {env!r}, {counts})"
    return run_job(job, None if out is None else Path(out), chunk, scheduler, progress)


def run_job(
    job: Job, directory: Path | None, batch_size: int | None, scheduler: str | None, progress: bool
) -> Any:
    """Finish one job, and return its run or raise what stopped it."""
    job.directory = RunDirectory(directory.absolute()) if directory else None
    batches = split_into_batches([job], batch_size, local=scheduler is None)
    with lock_directory(job.directory.path) if job.directory else contextlib.nullcontext():
        job.resume()
        run_pending_batches([job], batches, scheduler, progress)
    if job.error:
        raise job.error
    if job.directory:
        return job.open_run()
    schedule = job.schedule
    return Run(job.learner, job.env.spec, job.records, schedule.trials, job.env, schedule.max_steps)


def run_job_in_unused_directory(job: Job, directory: Path, *options: Any) -> Any:
    """As `run_job`, in the first of `directory`, `directory-2` and so on with no other run."""
    candidate, numbers = directory, itertools.count(2)
    while True:
        with contextlib.suppress(DirectoryConflictError):
            return run_job(job, candidate, *options)
        candidate = directory.with_name(f"{directory.name}-{next(numbers)}")


def run_pending_batches(
    jobs: Sequence[Job], batches: Sequence[SeedBatch], scheduler: str | None, progress: bool
) -> None:
    """Finish resumed jobs, whose directories the caller has locked."""
    batches = [batch for batch in batches if batch.count_remaining()]
    total = sum(len(job.seeds) * job.schedule.trials for job in jobs)
    with contextlib.ExitStack() as stack:
        client = stack.enter_context(cluster.connect_client(scheduler)) if scheduler else None
        for job in jobs:
            job.write_metadata()
            stack.callback(_write_outcome, job)
        done = total - sum(batch.count_remaining() for batch in batches)
        report_progress = stack.enter_context(open_progress_bar(progress, total, done))
        if client:
            cluster.run_remotely(batches, report_progress, client)
        elif batches:
            run_locally(batches, report_progress)


def _write_outcome(job: Job) -> None:
    if job.directory:
        job.directory.write_results(job.tabulate_results())
    if job.error:
        job.write_metadata()
