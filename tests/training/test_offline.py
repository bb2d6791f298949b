import dataclasses
import re
import tracemalloc

import jax
import numpy as np
import pandas as pd
import pytest

import jaxmarl_gp as mg
from jaxmarl_gp.app import cli
from jaxmarl_gp.buffer import get_capacity, make_empty
from tests.log_data import NAMES, make_log, make_survival_log
from tests.tiny import LeastSquaresLearner, Line, LinearModel, negative_distance

SHAPE = {"action_low": -1, "action_high": 1, "trial_steps": 10}  # shares the manual's compile


class NoisyModel(LinearModel):
    def predict(self, obs, action):
        return super().predict(obs, action)[0], np.full_like(obs, 0.1**2)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LowMemoryLearner(LeastSquaresLearner):
    """Needs little memory, and claims noise of standard deviation 0.1."""

    def estimate_memory(self, spec, row_count):
        return 100 * row_count

    def get_model(self, spec, state, agent=None):
        return NoisyModel(*state)


def make_arrays(count, episodes, noise=0.0, push=2.0):
    """x' = x + push · u + noise, with u uniform in [−1, 1]."""
    rng = np.random.default_rng(0)
    x, u = rng.uniform(-1, 1, (2, count))
    reached = x + push * u + noise * rng.normal(size=count)
    episode = np.arange(count) * episodes // count
    return {"state": x, "action": u, "reward": -x, "next_state": reached, "episode": episode}


@pytest.mark.parametrize(("noise", "covered"), [(0.1, 0.95), (0.2, 0.673)])
def test_held_out_error_and_calibration_have_their_known_values(noise, covered, tmp_path, capsys):
    run = mg.fit(make_arrays(8000, 50, noise), learner=LowMemoryLearner(), out=tmp_path)
    (row,) = pd.read_csv(tmp_path / "held_out.csv").itertuples()
    assert (row.column, row.rmse) == ("state", pytest.approx(noise, rel=0.05))
    assert row.relative_error == pytest.approx(noise / np.sqrt(4 / 3 + noise**2), rel=0.05)
    assert row.covered == pytest.approx(covered, abs=0.02) == run.results.held_out_covered[0]
    assert re.search(rf"8,000 transitions in 50 .*{row.covered:.3g}", capsys.readouterr().out, re.S)


@pytest.mark.parametrize(("episodes", "held_out"), [(10, np.r_[20:25, 45:50]), (1, np.r_[40:50])])
def test_validation_excludes_held_out_rows_and_the_policy_uses_all(episodes, held_out):
    push = np.full(50, 2.0)
    push[held_out] = 3.0
    log = make_arrays(50, episodes, push=push)
    run = mg.fit(log, learner=LowMemoryLearner(ridge=0.0))
    u = log["action"]
    expected = np.sqrt(np.mean(u[held_out] ** 2)) / np.std(3 * u[held_out])
    assert run.results.held_out_error[0] == pytest.approx(expected)
    assert run.results.push[0] == pytest.approx(np.average(push, weights=u**2))


def test_angle_error_ignores_revolutions(monkeypatch):
    log = make_arrays(50, 5, push=3.0)
    log["next_state"] = np.angle(np.exp(1j * log["next_state"]))
    monkeypatch.setattr(LowMemoryLearner, "get_model", lambda *_: NoisyModel(3.0, None))
    assert mg.fit(log, learner=LowMemoryLearner()).results.held_out_error[0] > 0.1
    assert (
        mg.fit(
            log, learner=LowMemoryLearner(), angles=[0], angle_unit="radians"
        ).results.held_out_error[0]
        < 1e-12
    )


def test_fitted_run_loads_and_an_agent_continues_it(tmp_path):
    run = mg.fit(
        make_arrays(50, 5), learner=LeastSquaresLearner(), out=tmp_path, validate=False, **SHAPE
    )
    stored = mg.load(tmp_path, learner=LeastSquaresLearner())
    assert stored.policy(seed=0)([0.3]) == run.policy(seed=0)([0.3])
    assert stored.evaluate(env=Line()).solved.item() == 1
    with pytest.raises(ValueError, match="choose another"):
        mg.fit("never read.csv", out=tmp_path)

    agent = mg.Agent.load(tmp_path, learner=LeastSquaresLearner())
    agent.observe([0], [1], 0, [2])
    assert agent.learn()["rows"] == 51 and agent.run().transitions(0).trial[-1] == 6
    agent.save(tmp_path)
    assert mg.load(tmp_path, learner=LeastSquaresLearner()).results.env_steps.tolist() == [50, 51]


def test_large_log_takes_bounded_memory_or_raises(tmp_path):
    pd.DataFrame(make_arrays(100_000, 4000)).to_csv(path := tmp_path / "log.csv", index=False)
    fit = mg.fit  # imports its modules, which must not count as the log's memory
    tracemalloc.start()
    run = fit(path, learner=LowMemoryLearner(), validate=False)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert run.results.rows[0] == 100_000 and peak < 15 * path.stat().st_size
    with pytest.raises(ValueError, match=r"1,048,576 rows would need about [\d,.]+ GB"):
        mg.fit(make_arrays(1_000_000, 1), learner=LeastSquaresLearner(), episode="")


def test_cpt_never_forms_a_kernel_matrix_over_all_rows(x64):
    spec, learner, row_count = mg.envs.MultiCartPole().spec, mg.CPT(), get_capacity(100_000)

    def update(data, key):
        return learner.update(spec, learner.init(spec, key), data, key)

    program = jax.make_jaxpr(update)(make_empty(spec, row_count), jax.random.key(0))
    shapes = set(re.findall(r"\d\[([\d,]+)\]", str(program)))
    largest = max(np.prod(list(map(int, shape.split(",")))) for shape in shapes)
    assert row_count <= largest < learner.support * row_count


def test_fit_prints_roles_and_rows_left_out(capsys):
    rows = make_log([10] * 3).drop(index=4).assign(**{"T\x1b[31m": 20.0})
    mg.fit(rows, learner=LeastSquaresLearner(), validate=False, **NAMES)
    output = capsys.readouterr().out
    for line in "x +state", "u +action", "r +reward", "time +step", r"T\\x1b\[31m +unused":
        assert re.search(f"^  {line}$", output, re.M)
    assert "rows left out: 1, before a gap in the clock (data rows 4)" in output
    assert "done: 0 terminations and 3 time limits" in output and "\x1b" not in output


def test_reward_function_needs_no_reward_column():
    rows, options = make_log([10] * 3).assign(goal=0.5), {"state": "x", "action": "u"}
    data = mg.fit(
        rows, learner=LeastSquaresLearner(reward=negative_distance), **options
    ).transitions(0)
    np.testing.assert_array_equal(data.reward, -np.abs(data.next_obs[:, 0]))
    run = mg.fit(rows, learner=LeastSquaresLearner(), track={"x": "goal"}, **options)
    assert (run.learner.reward, run.spec.exogenous) == (mg.TrackingReward(0, 1), (1,))
    np.testing.assert_allclose(run.transitions(0).reward, -((data.next_obs[:, 0] - 0.5) ** 2))
    with pytest.raises(ValueError, match="LeastSquaresLearner needs a reward"):
        mg.fit(rows, learner=LeastSquaresLearner(), **options)


def test_transitions_of_a_run_give_the_same_model():
    trained = mg.train(LeastSquaresLearner(), Line(), trials=2, seeds=1, evaluate_after=[])
    data = trained.transitions(0)
    run = mg.fit(data, spec=trained.spec, learner=LeastSquaresLearner())
    assert run.results.push[0] == trained.results.push[1]
    with pytest.raises(ValueError, match="Transitions require spec"):
        mg.fit(data)
    with pytest.raises(ValueError, match=r"\(state_dim, action_dim\) = \(2, 1\)"):
        mg.fit(data, spec=dataclasses.replace(trained.spec, state_dim=2))


def test_team_log_gives_each_member_its_own_action():
    rows = make_log([10] * 5).assign(v=lambda t: -t.u)
    learner = mg.Team(member=LeastSquaresLearner(ridge=0.0))
    run = mg.fit(rows, learner=learner, seats=[1, 1], **NAMES | {"action": "u,v"})
    assert (
        run.model(0, agent=1).push == pytest.approx(-0.5) and run.results.held_out_error[0] < 1e-9
    )


def test_log_without_reward_gives_a_model_and_its_free_run(tmp_path, capsys):
    rows = make_log([200], noise=0.01)
    rows.loc[[50, 180], "x"] = 65535
    run = mg.fit(rows[["x", "u"]], state="x", action="u", out=tmp_path)
    mean, _ = mg.load(tmp_path).model(0).simulate(rows[["x"]][:10], rows[["u"]][:20])
    np.testing.assert_allclose(mean[:, 0], rows.x[:20], atol=0.1)
    (row,) = pd.read_csv(tmp_path / "held_out.csv").itertuples()
    assert run.learner == mg.Identification() and max(row.free_run_rmse, row.arx_rmse) < 0.1
    assert (tmp_path / "free-run.png").read_bytes().startswith(b"\x89PNG")
    assert re.search("left out of the model: 4, .*free_run_rmse", capsys.readouterr().out, re.S)


@pytest.mark.parametrize(("value", "row"), [(65535, 20), (1e200, 44)])
def test_sensor_glitch_is_left_out_and_counted(value, row, capsys):
    rows = make_log([10] * 6, seed=1)
    rows.loc[row + 1, "x"] = value
    run = mg.fit(rows, **NAMES | SHAPE)
    assert run.model(0).predict([0.2], [0.4])[0][0] == pytest.approx(0.4, abs=0.01)
    assert run.results.status[0] == "ok"
    assert run.results.excluded_rows[0] == 2 and run.results.held_out_error[0] < 0.05
    assert "transitions left out of the model: 2," in capsys.readouterr().out


def test_policy_avoids_the_failures_that_done_marks():
    policy = mg.fit(make_survival_log(15), validate=False, **NAMES | SHAPE).policy(0)
    for x in np.array([[-0.8], [0.0], [0.8]]):
        controller = policy.make_controller()
        assert all(abs(x := x + 0.5 * controller(x)) <= 1 for _ in range(20))


def test_log_without_excitation_is_saved_with_a_failure_status(tmp_path, capsys):
    log = make_arrays(50, 5)
    log |= {"action": -log["state"], "next_state": 0.5 * log["state"]}
    pd.DataFrame(log).to_csv(tmp_path / "log.csv", index=False)
    options = "--state state --action action --action-low -1 --action-high 1 --trial-steps 10"
    paths = [str(tmp_path / "log.csv"), "--out", str(tmp_path / "run")]
    assert cli.run_command(["fit", *paths, *options.split(), "--no-validate"]) == 1
    assert "no excitation" in capsys.readouterr().out
    run = mg.load(tmp_path / "run")
    assert run.results.status.tolist() == ["insufficient_data"] and len(run.failures) == 1
    assert len(run.transitions(0).obs) == 50 and (tmp_path / "run" / "closed-loop.png").exists()


def test_command_options_enter_the_spec(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make_log([10] * 3).assign(goal=0.5).to_csv("log.csv", index=False)
    command = (
        "fit log.csv --state x --action 4 --track x=goal --action-change-weight 2 --state-high x=9 "
        "--max-action-change 0.3 --learner tests.tiny:LeastSquaresLearner --out run"
    )
    assert cli.run_command(command.split()) == 0
    reward = mg.TrackingReward(0, 1, action_change_weight=2)
    spec = mg.load("run", learner=LeastSquaresLearner(reward=reward)).spec
    assert (spec.exogenous, spec.state_high, spec.max_action_change) == ((1,), (9, np.inf), (0.3,))


def test_untried_discrete_action_is_uncertain():
    log = make_arrays(50, 5)
    log["action"] = np.resize([0, 2, 3], 50)
    log["next_state"] = log["state"] + np.array([-0.3, np.nan, 0.1, 0.3])[log["action"]]
    model = mg.fit(log, discrete=True, trial_steps=10, validate=False).model(0)
    std = np.sqrt(model.predict(np.zeros((4, 1)), np.arange(4)[:, None])[1][:, 0])
    assert std[1] > 0.1 and std[[0, 2, 3]].max() < 0.02


def test_default_policy_stays_where_the_model_is_certain():
    def advance(x, u):
        return x + 0.3 * u + 0.1 * np.sin(8 * x)

    def get_max_state(**options):
        policy = mg.fit(log, validate=False, **SHAPE, **options).policy(0)
        trajectory = [np.array([-0.5])]
        for _ in range(10):
            trajectory.append(advance(trajectory[-1], policy(trajectory[-1])))
        return np.max(trajectory)

    # The reward rises to the right, but the log stops at 0.
    x, u = np.random.default_rng(0).uniform([[-1], [-1]], [[0], [1]], (2, 60))
    log = {"state": x, "action": u, "reward": advance(x, u), "next_state": advance(x, u)}
    assert -0.15 < get_max_state() < 0.1 < get_max_state(learner=mg.CPT())
