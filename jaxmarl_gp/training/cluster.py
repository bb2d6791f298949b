"""Train batches on a Dask cluster. Records travel both ways, so no disk is shared."""

import collections
import functools
import logging
import pickle
import threading
import time
import uuid
from collections.abc import Callable, Sequence
from typing import Any

import jax

from jaxmarl_gp.io.metadata import get_library_versions
from jaxmarl_gp.io.record import Record
from jaxmarl_gp.training.batch_runner import BatchRunner
from jaxmarl_gp.training.fingerprint import Workload
from jaxmarl_gp.training.seed_batch import SeedBatch

CHECKPOINT_INTERVAL_SECONDS = 10.0  # after which a worker ends its trial and returns the records
POLL_SECONDS = 2.0

logger = logging.getLogger(__name__)


def connect_client(scheduler: str) -> Any:
    """A client of the scheduler at that address."""
    try:
        import distributed
    except ImportError as error:
        raise ValueError("a scheduler needs Dask: pip install 'jaxmarl-gp[dask]'") from error
    client = distributed.Client(scheduler, set_as_default=False)
    if not client.nthreads():
        logger.warning("%s has no workers yet: waiting for one", scheduler)
    return client


def run_remotely(
    batches: Sequence[SeedBatch], report_progress: Callable[[int], None], client: Any
) -> None:
    """Finish the batches. The scheduler reassigns the time slice of a worker that is lost."""
    queue, any_done, workers = collections.deque(batches), threading.Event(), client.nthreads()
    running: dict[Any, SeedBatch] = {}
    tokens: dict[Workload, str] = collections.defaultdict(lambda: uuid.uuid4().hex)
    while queue or running:
        previous, workers = workers, client.nthreads()
        for address in previous.keys() - workers.keys():
            outlook = f"{len(workers)} remain" if workers else "none remains, so waiting for one"
            logger.warning("lost the worker %s: %s", address, outlook)
        # Enough slices to keep the workers busy, however many join, and few enough for our memory.
        while queue and len(running) < 2 * sum(workers.values()) + 8:
            if (batch := queue.popleft()).count_remaining():
                future = _submit_time_slice(client, batch, tokens[batch.job.workload])
                future.add_done_callback(lambda _: any_done.set())
                running[future] = batch
        any_done.wait(POLL_SECONDS if running else 0)
        any_done.clear()
        for future in [future for future in running if future.done()]:
            batch = running.pop(future)
            if future.status == "cancelled":
                raise ConnectionError("lost the scheduler: run the same command again to continue")
            if future.status == "error":
                batch.mark_failed(future.exception())
                continue
            before = batch.count_remaining()
            batch.save_records(pickle.loads(future.result()))
            report_progress(before - batch.count_remaining())
            queue.appendleft(batch)


def _submit_time_slice(client: Any, batch: SeedBatch, token: str) -> Any:
    import cloudpickle

    def call_on_worker(payload: bytes) -> bytes:
        return cloudpickle.dumps(cloudpickle.loads(payload)())

    # The scheduler sees only bytes, so it imports neither this package nor the user's modules.
    settings = _get_release(), token, CHECKPOINT_INTERVAL_SECONDS, batch.job.env
    call = functools.partial(_run_time_slice, *settings, *batch.load_arguments())
    return client.submit(call_on_worker, cloudpickle.dumps(call), pure=False)


def _get_release() -> str:
    return ", ".join(f"{name} {get_library_versions()[name]}" for name in ("jaxmarl-gp", "jax"))


def _run_time_slice(
    release: str, token: str, seconds: float, env: Any, learners: list[Any], *arguments: Any
) -> list[Record]:
    if release != _get_release():
        raise ValueError(f"a worker has {_get_release()}, and the client has {release}")
    # Functions arrive as new objects each time, which JAX would compile again: keep the first.
    workload = _get_worker_cache(token).setdefault("workload", Workload(env, learners[0]))
    structure = jax.tree.structure(workload.learner)
    learners = [jax.tree.unflatten(structure, jax.tree.leaves(learner)) for learner in learners]
    deadline = time.monotonic() + seconds
    with workload.scope():
        runner = BatchRunner(workload.task, learners, *arguments)
        for _ in runner.run_trials():
            if time.monotonic() > deadline:
                break
        return runner.flush_records()


@functools.lru_cache(64)
def _get_worker_cache(token: str) -> dict[str, Workload]:
    return {}
