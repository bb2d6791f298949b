"""Split jobs into batches of seeds, each of which one worker takes through all its trials."""

import collections
import dataclasses
import math
from collections.abc import Hashable, Iterable, Sequence

from jaxmarl_gp.io import host_resources
from jaxmarl_gp.io.record import Record
from jaxmarl_gp.protocols import Learner
from jaxmarl_gp.training import resources
from jaxmarl_gp.training.batch_runner import Schedule
from jaxmarl_gp.training.run_config import Job
from jaxmarl_gp.types import validate_integer

MAX_CPU_BATCH_BYTES = 16 * 2**20  # a larger batch misses the cache
MAX_CPU_BATCH_SIZE = 128


@dataclasses.dataclass(frozen=True)
class SeedBatch:
    """Seeds of jobs that share a program. Their records are loaded only when training starts."""

    job_seed_pairs: Sequence[tuple[Job, int]]
    size: int  # including padding

    @property
    def job(self) -> Job:
        """One that represents all, in whatever their program depends on."""
        return self.job_seed_pairs[0][0]

    def count_remaining(self) -> int:
        """The trials left, summed over the seeds of jobs that have not failed."""
        pairs = ((job, seed) for job, seed in self.job_seed_pairs if not job.error)
        return sum(job.schedule.count_remaining(job.records[seed]) for job, seed in pairs)

    def load_arguments(self) -> tuple[list[Learner], list[Record], int, Schedule]:
        """The arguments of `BatchRunner` that follow the task."""
        learners = [job.learner for job, _ in self.job_seed_pairs]
        records = [job.load_record(seed) for job, seed in self.job_seed_pairs]
        return learners, records, self.size, self.job.schedule

    def save_records(self, records: Iterable[Record]) -> None:
        for (job, _), record in zip(self.job_seed_pairs, records, strict=True):
            job.save_record(record)

    def mark_failed(self, error: Exception) -> None:
        for job, _ in self.job_seed_pairs:
            job.error = error


def split_into_batches(
    jobs: Sequence[Job], batch_size: int | None = None, local: bool = True
) -> list[SeedBatch]:
    """Batches that depend on the request and not on its progress. Raises if one would not fit."""
    if batch_size is not None:
        batch_size = validate_integer("chunk", batch_size)
    needed, hint = sum(job.result_bytes for job in jobs), "use fewer seeds or trials, or give `out`"
    host_resources.validate_memory("the results", needed, host_resources.get_host_memory(), hint)
    groups: dict[Hashable, list[Job]] = collections.defaultdict(list)
    for job in jobs:
        groups[job.program_key].append(job)
    batches = []
    for first, *others in groups.values():
        for job in others:
            job.workload = first.workload
        pairs = [(job, seed) for job in (first, *others) for seed in job.seeds]
        size = _select_batch_size(first, len(pairs), batch_size)
        if local:
            host_resources.validate_memory(
                f"{first.max_rows:,} rows in batches of {size}",
                size * first.working_bytes,
                resources.get_working_memory(),
                "use fewer trials, a smaller max_steps or a smaller chunk",
            )
        batches += [SeedBatch(pairs[i : i + size], size) for i in range(0, len(pairs), size)]
    return batches


def _select_batch_size(job: Job, seed_count: int, requested: int | None) -> int:
    """One size for all batches of these seeds, so that they share their programs."""
    if not job.is_batchable:
        return 1
    if requested:
        return min(requested, seed_count)
    if devices := resources.get_accelerators():
        worker_count, limit = len(devices), resources.get_working_memory() // job.working_bytes
    elif job.learner.keeps_history or job.learner.compiles_stages:
        return 1  # alone, a fit stops when it converges, and its buffer is no larger than it needs
    else:
        worker_count = host_resources.count_cores()
        limit = min(MAX_CPU_BATCH_SIZE, MAX_CPU_BATCH_BYTES // job.working_bytes)
    round_count = math.ceil(seed_count / (worker_count * max(limit, 1)))
    return math.ceil(seed_count / (worker_count * round_count))
