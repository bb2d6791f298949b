import os
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import jaxmarl_gp as mg
from jaxmarl_gp.app import cli
from jaxmarl_gp.experiments.config import make_env, parse_settings
from tests.tiny import HostLine, LeastSquaresLearner, Line, negative_distance

TINY = "train tests.tiny:Line --learner tests.tiny:LeastSquaresLearner --trials 2 --seeds 2"


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    """Runs a command line in an empty directory, and gives its status, output and errors."""
    monkeypatch.chdir(tmp_path)
    return lambda line: (cli.run_command(shlex.split(line)), *capsys.readouterr())


def test_help_loads_no_jax():
    script = Path(sys.executable).with_name("jaxmarl-gp")
    arguments = [sys.executable, "-X", "importtime", script, "train", "--help"]
    done = subprocess.run(arguments, capture_output=True, text=True, check=True)
    loaded = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "--first-seed" in done.stdout and "typer" in loaded and not loaded & {"jax", "numpy"}


def test_train_writes_the_run_and_evaluate_repeats_the_evaluation(command):
    line = f"{TINY} --first-seed 7 --set gain=0.5 --set env.push=3 --out here"
    status, out, errors = command(line)
    expected = mg.train(
        LeastSquaresLearner(gain=0.5), Line(push=3.0), trials=2, seeds=2, first_seed=7
    ).results
    median = f"{expected.query('trial == 2').eval_return.median():.4g}"
    assert status == 0 and median in out and "compiling" in errors and "1/4 trials" in errors
    assert Path("here/results.csv").read_text() == expected.to_csv(index=False)
    assert Path("here/learning-curve.png").read_bytes().startswith(b"\x89PNG")
    assert mg.load("here").metadata["command"] == f"jaxmarl-gp {line}"

    assert "as in --env tests.tiny:Line" in command("evaluate here")[2]
    again = "evaluate here --env tests.tiny:Line --learner tests.tiny:LeastSquaresLearner"
    status, out, _ = command(again)
    assert status == 0 and median in out
    assert median not in command(f"{again} --set env.push=2")[1]
    assert "gain is fixed by training" in command(f"{again} --set gain=2")[2]


def test_without_a_directory_the_same_command_continues_and_another_gets_a_new_one(command):
    assert command(TINY)[0] == 0
    assert "4/6 trials were done before" in command(f"{TINY} --trials 3")[2]
    assert command(TINY)[0] == 0
    first, second = sorted(Path("runs").iterdir())
    assert second.name == f"{first.name}-2"
    assert [len(mg.load(directory).results) for directory in (first, second)] == [6, 4]


def test_a_reward_function_is_named_again_to_evaluate(command):
    assert command(f"{TINY} --set reward=tests.tiny:negative_distance --out here")[0] == 0
    assert (
        mg.load("here", learner=LeastSquaresLearner(reward=negative_distance)).learner.reward
        is negative_distance
    )
    again = "evaluate here --env tests.tiny:Line --learner tests.tiny:LeastSquaresLearner"
    assert "learner.reward differs" in command(again)[2]
    assert command(f"{again} --set reward=tests.tiny:negative_distance")[0] == 0


def test_max_steps_ends_training_and_shows_one_row_for_all_seeds(command):
    status, out, _ = command(f"{TINY} --trials 1000 --evaluate-every 999 --max-steps 8 --out here")
    assert status == 0 and mg.load("here").results.env_steps.tolist() == [6, 8] * 2
    assert out.splitlines()[1].split()[:4] == ["2", "2", "0", "8"]


def test_options_reach_the_constructor_of_a_library():
    settings = parse_settings(["env.g=1.62", "env.state_high=[inf, inf, 4]"])
    env = make_env("gymnasium:Pendulum-v1", settings)
    assert env.spec.state_high == (np.inf, np.inf, 4)
    simulator = env.open()
    _, sine, speed = simulator.reset(0)
    assert simulator.step(np.zeros(1))[0][2] == pytest.approx(speed + 0.075 * 1.62 * sine, abs=1e-6)


def test_control_characters_from_a_run_stay_text(command):
    env = HostLine(crash_seed=0, message="\x1b[2J")
    mg.train(LeastSquaresLearner(), env, trials=1, seeds=1, out="here")
    _, out, errors = command(
        "evaluate here --env tests.tiny:HostLine --learner tests.tiny:LeastSquaresLearner"
    )
    assert "\x1b" not in out + errors and r"ConnectionError: \x1b[2J" in errors


def test_failures_show_in_the_output_and_the_exit_status(command):
    status, _, errors = command(f"{TINY} --set gain=inf --out failed")
    assert status == 1 and "Failed seeds: 2 of 2" in errors
    assert "seed 1, trial 1: the model could not be fitted" in errors
    for learner, expected in {"LeastSquaresLearner": 0, "BrokenLearner": 1}.items():
        text = f'env = "tests.tiny:Line"\r\nlearner = "tests.tiny:{learner}"\r\nseeds = 2\r\n'
        Path(f"{learner}.toml").write_bytes(text.encode("utf-8-sig"))
        assert "MB_a_chunk" in command(f"sweep {learner}.toml --dry-run")[1]
        assert not Path("runs", learner).exists()
        status, _, errors = command(f"sweep {learner}.toml")
        assert status == expected and ("Failed runs: 1 of 1" in errors) == expected


def test_fit_gives_the_policy_of_the_same_arrays(command):
    x, u = np.random.default_rng(0).uniform(-1, 1, (2, 30))
    log = pd.DataFrame({"x": x, "u": u, "r": -(x**2), "next": x + 2 * u})
    log.to_csv("log.csv", sep=";", decimal=",", index=False)
    status, out, _ = command(
        "fit log.csv --state x --action u --reward r --next-state next --decimal , --out fitted "
        "--action-low -1 --action-high 1 --learner tests.tiny:LeastSquaresLearner --set ridge=0"
    )
    run = mg.load("fitted", learner=LeastSquaresLearner(ridge=0.0))
    assert status == 0 and "rmse" in out and run.spec.action_low == (-1,)
    assert run.policy(seed=0)([0.5]) == pytest.approx(-0.25)
    assert command("report fitted")[0] == 0 and "logged data" in Path(
        "fitted/report/report.html"
    ).read_text("utf-8")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train --seeds 0", "seeds must be an integer, at least 1"),
        ("train --set discount=1", "discount"),
        ("train --set speed=3", "unknown setting 'speed'"),
        ("train --set env.carts=0", "carts"),
        ("train --set discount", "KEY=VALUE"),
        ("train --set discount=0,9", "must be of type float"),
        ("train --set reward=fast", "expected package.module:function"),
        ("train --set reward=missing:reward", "No module named 'missing'"),
        ("train --learner mlpr", "discrete states"),
        ("train --learner sac", "unknown learner 'sac'"),
        ("train pong", "unknown environment 'pong'"),
        ("train --seeds 1000000000", "GB"),
        ("train --trials 100000000 --evaluate-every 2", "GB"),
        ("train --max-steps 0", "max_steps must be an integer, at least 1"),
        ("evaluate nowhere", "holds no run"),
        ("report nowhere", "holds no run"),
        (f"sweep {os.devnull}", "the sweep is empty"),
        ("sweep nowhere.toml", "nowhere.toml"),
        ("fit a.csv --state x --action u --reward r --out o --action-low x", "takes numbers"),
    ],
)
def test_bad_input_gets_one_line_before_any_compile(command, line, message, compiles):
    status, out, errors = command(line)
    assert status == 2 and message in errors and errors.count("\n") == 1
    assert not (out or compiles or list(Path().iterdir()))


@pytest.mark.parametrize(
    ("line", "module", "extra"),
    [
        ("train gymnasium:Pendulum-v1", "gymnasium", "gymnasium"),
        (f"{TINY} --scheduler tcp://127.0.0.1:1", "distributed", "dask"),
    ],
)
def test_a_missing_extra_is_named(command, line, module, extra, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    status, _, errors = command(line)
    assert status == 2 and f"pip install 'jaxmarl-gp[{extra}]'" in errors
