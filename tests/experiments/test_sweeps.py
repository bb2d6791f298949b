import copy
import random
import signal
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

import jaxmarl_gp as mg
from jaxmarl_gp.experiments.parameter_grid import expand_grids
from jaxmarl_gp.experiments.sweep import describe_sweep
from jaxmarl_gp.io import atomic_write
from jaxmarl_gp.training.seed_batch import split_into_batches
from tests.processes import get_exit_status, run_signaled_command
from tests.tiny import LeastSquaresLearner, Line, negative_distance

SWEEP_FILES = sorted(Path(__file__).parents[2].glob("scripts/sweeps/*.toml"))
TINY = {
    "env": "tests.tiny:Line",
    "learner": "tests.tiny:LeastSquaresLearner",
    "trials": 2,
    "seeds": 2,
}
LONG_SWEEP = """
env = "tests.tiny:Line"
learner = "tests.tiny:LeastSquaresLearner"
trials = 8
seeds = 50
evaluate_every = 4
set = { gain = [0.5, 1], env.fault = 0.55 }
"""


def test_each_point_of_a_grid_is_the_run_that_train_gives(tmp_path):
    settings = {"gain": (0.5, 1), "ridge": np.array([0.1, 2.5])}
    done = mg.sweep(TINY | {"name": "a", "set": settings}, tmp_path)
    assert list(done.runs) == [f"a gain={g} ridge={r}" for g in (0.5, 1) for r in (0.1, 2.5)]
    stored = pd.read_csv(tmp_path / "results.csv")
    assert len(stored) == 16 and not done.errors
    for (gain, ridge), rows in stored.groupby(["set.gain", "set.ridge"]):
        alone = mg.train(
            LeastSquaresLearner(gain=gain, ridge=ridge), Line(), trials=2, seeds=2
        ).results
        assert rows.eval_return.tolist() == pytest.approx(alone.eval_return.tolist(), rel=1e-12)


def test_traced_settings_share_one_compile_and_one_batch(tmp_path, compiles):
    plan = TINY | {"set": {"gain": [0.5, 1], "label": "shared", "reward": "known", "env.push": 2}}
    (batch,) = split_into_batches(expand_grids(plan), 4)
    assert [job.learner.gain for job, _ in batch.job_seed_pairs] == [0.5, 0.5, 1, 1]
    returns = mg.sweep(plan, tmp_path, chunk=4).results.eval_return
    assert compiles.count("jit(_advance_batch)") == 1
    alone = [
        mg.train(LeastSquaresLearner(gain=g), Line(), trials=2, seeds=2).results for g in (0.5, 1.0)
    ]
    assert returns.tolist() == pytest.approx(pd.concat(alone).eval_return.tolist())


def test_a_dry_run_shows_programs_and_memory_without_compiling(compiles):
    table = describe_sweep(
        TINY | {"trials": 100, "set": {"label": ["a", "b"], "gain": [1, 2]}}, chunk=4
    )
    assert table.program.tolist() == [1, 1, 2, 2] and not compiles
    assert table.MB_a_chunk.tolist() == pytest.approx([4 * 8 * 1024**2 / 1e6] * 4, rel=0.01)


@pytest.mark.parametrize("file", SWEEP_FILES, ids=lambda file: file.name)
def test_the_example_sweeps_are_valid(file):
    assert len(describe_sweep(file)) > 1


def test_settings_reach_the_learner_and_the_task():
    settings = {"reward": ["known", "tests.tiny:negative_distance", "none"], "env": {"push": 3}}
    known, own, none = expand_grids(TINY | {"grid": [{"set": settings}]})
    assert known.env == Line(push=3.0) and known.learner.reward == known.env.reward
    assert own.learner.reward is negative_distance and none.learner.reward is None


def test_a_team_takes_the_settings_that_its_member_lacks():
    settings = {"optimism": 1, "turns": False, "schedule": [[0, 0, 1]]}
    (job,) = expand_grids({"env": "multi-cart-pole-team", "set": settings})
    member = mg.CPT(optimism=1.0).specialize(job.env.spec).member
    assert job.learner == mg.Team(member=member, turns=False, schedule=(0, 0, 1))
    with pytest.raises(ValueError, match=r"unknown setting 'turn': Team has .*turns.*optimism"):
        expand_grids({"env": "multi-cart-pole-team", "set": {"turn": 1}})


@pytest.mark.parametrize(
    ("last_grid", "message"),
    [
        ({"set": {"gian": 1}}, "unknown setting 'gian': LeastSquaresLearner has gain, ridge"),
        ({"set": {"gain": "high"}}, "gain must be of type float, got 'high'"),
        ({"set": {"ridge": [1, -1]}}, "ridge=-1.*ridge must not be negative"),
        ({"set": {"gain": []}}, "the list for gain is empty"),
        ({"set": {"env": {"steps": 2.5}}}, "steps must be of type int"),
        ({"gain": 1}, "unknown key 'gain'.*settings go under"),
        ({"learner": "sac"}, "unknown learner 'sac'"),
        ({"env": "pong"}, "unknown environment 'pong'"),
        ({"name": "b", "seeds": [1, 2]}, "seeds must be an integer"),
        ({"name": "b", "seeds": 10**10}, "seeds must stay below"),
        ({"name": "b", "trials": 10**6}, "would need about"),
        ({"set": dict.fromkeys(("gain", "ridge", "noise"), range(1000))}, "at most 10,000 runs"),
        ({}, "two runs are both"),
    ],
)
def test_the_whole_plan_is_validated_before_training(last_grid, message, tmp_path, compiles):
    with pytest.raises(ValueError, match=message):
        mg.sweep(TINY | {"grid": [{}, last_grid]}, tmp_path / "out")
    assert not compiles and not (tmp_path / "out").exists()


def test_a_grid_may_grow_and_another_sweep_is_rejected(tmp_path):
    plan = TINY | {"set": {"gain": [0.5]}}
    (first,) = mg.sweep(plan, tmp_path).runs.values()
    file = first.directory.path / "seeds" / "0.npz"
    written, larger = file.stat().st_mtime_ns, copy.deepcopy(plan) | {"seeds": 3}
    larger["set"]["gain"].insert(0, 1)
    grown = mg.sweep(larger, tmp_path).results
    assert file.stat().st_mtime_ns == written
    assert_frame_equal(grown, mg.sweep(larger, tmp_path / "fresh").results)
    with pytest.raises(ValueError, match="holds another sweep"):
        mg.sweep(plan, tmp_path)
    with pytest.raises(ValueError, match="already holds"):
        mg.train(LeastSquaresLearner(), Line(), out=tmp_path)
    with atomic_write.lock_directory(tmp_path), pytest.raises(ValueError, match="in use"):
        mg.train(LeastSquaresLearner(gain=0.5), Line(), out=first.directory.path)
    assert len(pd.read_csv(tmp_path / "results.csv")) == 12


def test_a_failed_run_is_reported_and_the_others_finish(tmp_path):
    done = mg.sweep(
        TINY | {"learner": ["tests.tiny:BrokenLearner", "tests.tiny:LeastSquaresLearner"]}, tmp_path
    )
    assert done.errors == {"tests.tiny:BrokenLearner": "ArithmeticError: a bug in the learner"}
    assert done.runs["tests.tiny:BrokenLearner"].unfinished == [0, 1]
    assert done.results.run.tolist() == ["tests.tiny:LeastSquaresLearner"] * 4


def test_a_sweep_interrupted_and_killed_at_20_random_times_loses_no_row(tmp_path):
    (file := tmp_path / "long.toml").write_text(LONG_SWEEP)
    uninterrupted, out, rng = (
        mg.sweep(file, tmp_path / "uninterrupted"),
        tmp_path / "out",
        random.Random(0),
    )
    assert 0 < (uninterrupted.results.status != "ok").sum() < 500  # failed seeds must survive too
    command = ["sweep", str(file), "--out", str(out)]

    assert get_exit_status(run_signaled_command, command, signal.SIGINT, 8, 0, tmp_path) == 130
    errors = (tmp_path / "errors.txt").read_text()
    assert "Finished trials are kept" in errors and "Traceback" not in errors
    assert 0 < len(pd.read_csv(out / "results.csv")) < 800
    for _ in range(20):
        timing = rng.randint(1, 40), rng.uniform(0, 0.003)
        assert (
            get_exit_status(run_signaled_command, command, signal.SIGKILL, *timing, tmp_path) == -9
        )
    mg.sweep(file, out)
    tables = [path.relative_to(out) for path in out.rglob("results.csv")]
    assert len(tables) == 3
    for table in tables:
        assert (out / table).read_text() == (tmp_path / "uninterrupted" / table).read_text()
