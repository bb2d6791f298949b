import contextlib
import itertools
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import distributed
import pytest
from pandas.testing import assert_frame_equal

import jaxmarl_gp as mg
from jaxmarl_gp.training import cluster
from jaxmarl_gp.training.seed_batch import SeedBatch
from tests.tiny import LeastSquaresLearner, Line

# Without explicit addresses Dask looks for its outward one, and listens on all.
LOOPBACK = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]


@pytest.fixture(scope="module")
def dask(tmp_path_factory):
    """A scheduler's address and its two workers, all in processes and a directory of their own."""
    directory = tmp_path_factory.mktemp("cluster")
    # Only the workers can import the tests' own learners and environments.
    paths = {"scheduler": "", "worker": str(Path(__file__).parents[2])}
    with contextlib.ExitStack() as stack:

        def start(role, *arguments):
            command = [sys.executable, "-m", f"distributed.cli.dask_{role}", *arguments, *LOOPBACK]
            environment = os.environ | {"PYTHONPATH": paths[role]}
            process = stack.enter_context(subprocess.Popen(command, cwd=directory, env=environment))
            stack.callback(process.kill)
            return process

        scheduler, file = (
            start("scheduler", "--port=0", "--scheduler-file=at.json"),
            directory / "at.json",
        )
        while not (file.exists() and file.read_text().endswith("}")):
            assert scheduler.poll() is None
            time.sleep(0.05)
        address = json.loads(file.read_text())["address"]
        workers = [start("worker", address, "--no-nanny", "--nthreads=1") for _ in range(2)]
        with distributed.Client(address, set_as_default=False) as client:
            client.wait_for_workers(2, timeout=120)
        yield address, workers


def test_a_sweep_whose_worker_is_killed_gives_the_local_results(
    dask, tmp_path, monkeypatch, caplog
):
    address, workers = dask
    learners = ["tests.tiny:LeastSquaresLearner", "tests.tiny:BrokenLearner"]
    plan = {"env": "tests.tiny:Line", "learner": learners, "trials": 3, "seeds": 12}
    plan["set"] = {"gain": [0.5, 1], "reward": "known", "env.fault": 0.55}
    local = mg.sweep(plan, tmp_path / "local")
    returned, save_records = itertools.count(), SeedBatch.save_records

    def save_and_kill(batch, records):
        save_records(batch, records)
        if next(returned) == 10:
            workers[0].kill()

    monkeypatch.setattr(SeedBatch, "save_records", save_and_kill)
    monkeypatch.setattr(
        cluster, "CHECKPOINT_INTERVAL_SECONDS", 0
    )  # every trial returns to the client
    remote = mg.sweep(plan, tmp_path / "remote", scheduler=address)
    assert workers[0].wait(10) == -9 and len(remote.errors) == 2 and remote.errors == local.errors
    assert caplog.text.count("lost the worker") == 1
    tables = [(tmp_path / name / "results.csv").read_text() for name in ("local", "remote")]
    assert tables[0] == tables[1] and "non_finite_data" in tables[0]


def test_train_on_a_cluster_needs_no_directory_and_compiles_nothing_here(dask, compiles):
    learner, env = LeastSquaresLearner(label="remote"), Line(fault=0.55)
    remote = mg.train(learner, env, trials=1, seeds=3, scheduler=dask[0])
    assert not compiles
    local = mg.train(learner, env, trials=1, seeds=3)
    assert_frame_equal(remote.results, local.results, check_exact=True)
    assert remote.policy(seed=2)([0.5]) == local.policy(seed=2)([0.5])


def test_a_worker_with_another_release_is_rejected(dask, monkeypatch):
    monkeypatch.setattr(
        cluster, "get_library_versions", lambda: {"jaxmarl-gp": "0.0", "jax": "0.0"}
    )
    with pytest.raises(ValueError, match=r"a worker has .*, and the client has jaxmarl-gp 0\.0"):
        mg.train(LeastSquaresLearner(), Line(), seeds=1, scheduler=dask[0])
