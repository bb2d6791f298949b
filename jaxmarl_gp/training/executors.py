"""Train batches on this machine, with a thread for each core or GPU.

Compiled programs run without the interpreter lock, and the threads share one compile of each.
"""

import collections
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import Any

import jax

from jaxmarl_gp.io import host_resources
from jaxmarl_gp.training import resources
from jaxmarl_gp.training.batch_runner import BatchRunner
from jaxmarl_gp.training.seed_batch import SeedBatch

TRAINING_TO_SAVING_RATIO = 20  # of time, however cheap a trial is
ESTIMATED_SAVE_SECONDS = 0.003  # for one seed, until a save has been timed


def run_locally(batches: Sequence[SeedBatch], report_progress: Callable[[int], None]) -> None:
    """Finish the batches. On Ctrl-C or a failed save, every thread ends its trial and saves."""
    batch_bytes = max(batch.size * batch.job.working_bytes for batch in batches)
    max_threads = host_resources.get_host_memory() // (2 * batch_bytes)
    thread_count = min(host_resources.count_cores(), max_threads)
    devices = resources.get_accelerators() or [None] * max(1, thread_count)
    queue, stop = collections.deque([*batches, *[None] * len(devices)]), threading.Event()

    def run_worker(device: Any) -> None:
        with jax.default_device(device):
            while not stop.is_set() and (batch := queue.popleft()):
                if batch.count_remaining():
                    with batch.job.workload.scope():
                        _run_batch(batch, report_progress, stop)

    with ThreadPoolExecutor(len(devices)) as pool:
        try:
            for finished in as_completed([pool.submit(run_worker, device) for device in devices]):
                finished.result()
        finally:
            stop.set()


def _run_batch(
    batch: SeedBatch, report_progress: Callable[[int], None], stop: threading.Event
) -> None:
    runner = BatchRunner(batch.job.workload.task, *batch.load_arguments())
    trials = runner.run_trials()
    next_save = time.monotonic() + TRAINING_TO_SAVING_RATIO * ESTIMATED_SAVE_SECONDS * batch.size
    while not stop.is_set():
        try:
            report_progress(next(trials))
        except StopIteration:
            break
        except Exception as error:  # it ends these jobs, but not the others of a sweep
            batch.mark_failed(error)
            break
        if batch.job.directory and (start := time.monotonic()) > next_save:
            batch.save_records(runner.flush_records())
            next_save = start + TRAINING_TO_SAVING_RATIO * (time.monotonic() - start)
    batch.save_records(runner.flush_records())
