"""The check before deployment, distillation, and the exported programs."""

import dataclasses
import re
import runpy
import subprocess
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmarl_gp as mg
from jaxmarl_gp.app.cli import run_command
from jaxmarl_gp.io.c_export import write_c_source
from jaxmarl_gp.io.record import Record
from jaxmarl_gp.learners.distilled_policy import DistilledPolicy, InputLayout, Observer
from jaxmarl_gp.model_protocols import FittedModel, Prediction
from jaxmarl_gp.planning.policy_gp import PolicyGP, fit_policy_gp
from jaxmarl_gp.training.distillation import make_distilled_controller
from jaxmarl_gp.training.record_update import update_record
from tests.conftest import SCRIPTS
from tests.test_guides import DOCS, run_guide
from tests.tiny import IntegratingLearner, LeastSquaresLearner, Line

SPEC = mg.Spec(
    state_dim=2, action_low=-1, action_high=1, trial_steps=8, exogenous=1, state_high=[2, np.inf]
)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class IntegratorModel(FittedModel):
    """x' = x + u / 2, with an epistemic standard deviation of base_std + far_std · (x > 0.5)."""

    base_std: float = 0.001
    far_std: float = 0.0
    spec = SPEC

    def predict(self, state, action):
        mask, std = jnp.array([1.0, 0]), self.base_std + self.far_std * (state[0] > 0.5)
        return Prediction(state + mask * action / 2, mask * std**2, mask * 1e-8)


class DeadbeatState(NamedTuple):
    model: IntegratorModel


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class DeadbeatLearner(mg.Learner):
    """The optimal controller of `IntegratorModel`."""

    model: IntegratorModel
    reward = mg.TrackingReward(0, 1)

    def init(self, spec, key):
        return DeadbeatState(self.model)

    def update(self, spec, state, data, key):
        return state, {}

    def act(self, spec, state, carry, context, key, *, explore):
        return 2 * (context.obs[1:] - context.obs[:1]), carry


def make_run(learner, spec, obs, action, next_obs):
    ones = np.ones(len(obs), int)
    data = mg.Transitions(obs, action, 0.0 * ones, next_obs, ones < 0, ones, ones > 0)
    record = update_record(learner, spec, Record(0, env_steps=len(obs), transitions=data))
    return mg.Run(learner, spec, {0: record})


def make_logged_run(setpoints=(1.0, -1.0), **model_settings):
    """A run from the log of a proportional controller that starts at 0."""
    obs = np.column_stack([np.zeros(17), np.repeat(setpoints, 8)[[*range(16), 15]]])
    for t in range(16):
        obs[t + 1, 0] = obs[t, 0] + 0.15 * (obs[t, 1] - obs[t, 0])
    learner = DeadbeatLearner(IntegratorModel(**model_settings))
    return make_run(learner, SPEC, obs[:-1], 2 * np.diff(obs[:, :1], axis=0), obs[1:])


@pytest.fixture
def compile_policy(monkeypatch):
    monkeypatch.syspath_prepend(SCRIPTS)
    return runpy.run_path(str(SCRIPTS / "export_c.py"))["CompiledPolicy"]


def test_check_predicts_the_known_cost_beside_the_logged_one():
    check = mg.check_deployment(make_logged_run(), names=["$x_$", "setpoint"])
    # The action saturates, so the error falls by 0.5 a step. The second window starts at 0.73.
    errors, steps = np.array([[1], [2 - 0.85**8]]), np.arange(1, 9)
    predicted = (np.maximum(errors - 0.5 * steps, 0) ** 2).sum(1).mean()
    assert check.supported and "supports the policy" in check.format_summary()
    assert check.metrics["predicted_cost"] == pytest.approx(predicted, rel=0.01)
    assert check.metrics["predicted_cost_low"] < predicted < check.metrics["predicted_cost_high"]
    assert check.metrics["logged_cost"] == pytest.approx(
        ((errors * 0.85**steps) ** 2).sum(1).mean()
    )
    assert check.logged.shape == (8, 3) and check.predicted.shape == (8, 8, 3)
    check.plot().draw_without_rendering()


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"setpoints": (1.0, 1.0)}, "no excitation"),
        ({"base_std": 1.0}, "insufficient excitation"),
        ({"far_std": 0.1}, "leaves the data"),
        ({"setpoints": (2.5, 0.0)}, "crosses a state limit"),
    ],
)
def test_check_names_why_the_data_does_not_support_a_policy(settings, reason):
    check = mg.check_deployment(make_logged_run(**settings))
    assert not check.supported and reason in check.reasons[0] and reason in check.format_summary()


def test_policy_gp_recovers_a_saturated_function_and_ignores_masked_inputs():
    x = np.random.default_rng(0).normal(size=(800, 3)) * [1e-4, 1e5, 1]
    expected = np.clip(2e4 * x[:, :1] + np.sin(2e-5 * x[:, 1:2]), -1, 1)
    saturation = np.trunc(expected[:600])
    gp = fit_policy_gp(x[:600], expected[:600], np.array([True, True, False]), 24, 10, saturation)
    errors = np.clip(gp.predict(x[600:] + np.array([0, 0, 1e9])), -1, 1) - expected[600:]
    assert np.quantile(np.abs(errors), 0.95) < 0.03


@pytest.mark.parametrize("discrete", [False, True])
def test_c_controller_equals_the_numpy_one(discrete, compile_policy, tmp_path):
    fields = {"discrete": True} if discrete else {"max_action_change": [0.3, 0.5], "exogenous": 1}
    spec = mg.Spec(
        state_dim=3, action_low=[1, -2], action_high=[3, 1], trial_steps=9, angles=2, **fields
    )
    layout, rng = (
        InputLayout(spec, *[0 if discrete else 2] * 2, not discrete),
        np.random.default_rng(0),
    )

    def sample_gp(d, k):
        shapes = (d,), (3, d), (5, 3), (k,), (k, d), (k, 5)
        return PolicyGP(*(rng.normal(0, 0.3, shape) for shape in shapes))

    size = sum(layout.sizes)
    observer = None if discrete else Observer(sample_gp(size + 2, 2), np.ones(2), 0.1, 0.7)
    policy = DistilledPolicy(layout, sample_gp(size, 7 if discrete else 2), observer)
    write_c_source(policy, tmp_path, ["*/ #error injected", "\n#error ??/", "{{ 1 }}\\"])
    step, controller = compile_policy(tmp_path).make_stepper(), make_distilled_controller(policy)
    expected = spec.neutral_action
    for obs in rng.uniform(-3, 3, (40, 3)):
        for invalid in (np.nan, np.inf):
            action, status = step(np.where(rng.permutation(3), obs, invalid))
            assert status == 1 and np.allclose(action, expected)
        previous, (expected,) = expected, controller(obs[None], expected[None])
        action, status = step(obs)
        np.testing.assert_allclose(action, expected, atol=1e-12)
        assert status == 0 and (discrete or (abs(action - previous) <= [0.3, 0.5]).all())


def test_distilled_c_reproduces_a_known_controller(compile_policy, tmp_path):
    distillation = mg.export_c(make_logged_run(), tmp_path, rounds=3)
    assert distillation.distilled_cost == pytest.approx(distillation.original_cost, rel=0.01)
    controller, x = compile_policy(tmp_path).make_controller(), -0.4
    for _ in range(4):
        (action,) = controller([x, 0.7])
        assert action == pytest.approx(min(2 * (0.7 - x), 1), abs=0.02)
        x += action / 2


@pytest.mark.parametrize("learner", [LeastSquaresLearner(), IntegratingLearner()])
def test_jax_export_follows_the_controller_and_reports_non_finite_input(learner, tmp_path, x64):
    run = make_run(learner, Line().spec, np.zeros((1, 1)), np.ones((1, 1)), np.full((1, 1), 2.0))
    policy, path = run.policy(0), tmp_path / "policy.jax"
    assert mg.export_policy(policy, path) == isinstance(learner, IntegratingLearner)
    if not isinstance(learner, IntegratingLearner):
        assert jax.export.deserialize(bytearray(path.read_bytes())).call(np.array([np.nan])) == 0
        mg.export_policy(policy, path, stateful=True)
    program, controller = (
        jax.export.deserialize(bytearray(path.read_bytes())),
        policy.make_controller(),
    )
    carry = np.zeros(program.in_avals[1].shape)
    for obs in np.array([[0.3], [0.2], [-0.4]]):
        action, carry, status = program.call(obs, carry)
        assert status == 0 and action == pytest.approx(controller(obs))
        held_action, held_carry, status = program.call(np.nan * obs, carry)
        assert status == 1 and held_action == action and (held_carry == carry).all()
    with pytest.raises(ValueError, match="requires the world model"):
        mg.export_c(run, tmp_path)


def test_guide_compiles_an_offset_free_controller(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    names, guide = run_guide("export"), (DOCS / "export.md").read_text("utf-8")
    assert names["distillation"].distilled_cost < 1.1 * names["distillation"].original_cost
    (tmp_path / "main.c").write_text(re.findall(r"```c\n(.*?)```", guide, re.S)[0], "utf-8")
    subprocess.run(re.findall(r"^gcc .*", guide, re.M)[0].split(), check=True)
    assert float(subprocess.check_output(tmp_path / "oven")) == pytest.approx(150, abs=0.9)

    names["run"].save("run", state_columns=["temperature", "setpoint"])
    assert run_command(["check", "run", "--plot", "response.png"]) == 0
    assert run_command(["export", "run", "--format", "c", "--rounds", "1", "--out", "c"]) == 0
    assert "obs[1]: setpoint" in (tmp_path / "c" / "policy.h").read_text("utf-8")
    assert "for the distilled one" in capsys.readouterr().out
    assert (tmp_path / "response.png").exists()
