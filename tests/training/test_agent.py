import dataclasses
import subprocess
import sys

import jax
import numpy as np
import pytest

import jaxmarl_gp as mg
from jaxmarl_gp.training.agent import LearningError
from tests.tiny import (
    IncrementalLearner,
    IntegratingLearner,
    LeastSquaresLearner,
    Line,
    RecursiveLeastSquaresLearner,
    negative_distance,
)

SPEC = Line().spec


def run_trials(agent, starts, learn=True):
    """Trials on the line, through one reused array, as a driver might."""
    obs = np.zeros(1)
    for start in starts:
        obs[:] = start
        for _ in range(SPEC.trial_steps):
            action = agent.act(obs)
            agent.observe(obs, action, -((obs + 2 * action) ** 2), obs + 2 * action)
            obs += 2 * action
        if learn:
            agent.learn()
    return agent


@pytest.mark.parametrize("learner", [LeastSquaresLearner(), RecursiveLeastSquaresLearner()])
def test_an_agent_repeats_what_training_does(learner):
    run = mg.train(learner, Line(), trials=3, seeds=1, first_seed=7)
    starts = [
        mg.train(learner, Line(), trials=n, seeds=1, first_seed=7).transitions(7).obs[-6, 0]
        for n in (1, 2, 3)
    ]
    own = run_trials(mg.Agent(learner, SPEC, seed=7), starts).run()
    columns = ["trial", "env_steps", "push", "rows", "draw", "train_return"]
    np.testing.assert_allclose(own.results[columns], run.results[columns], rtol=1e-12)
    np.testing.assert_allclose(own.transitions(7).obs[-6:], run.transitions(7).obs[-6:], rtol=1e-9)


def test_acting_never_compiles(compiles):
    agent = mg.Agent(LeastSquaresLearner(label="new to this process"), SPEC)
    assert compiles
    for trial in range(2):
        compiles.clear()
        run_trials(agent, [0.5], learn=False)
        agent.act([1], explore=not trial)
        agent.act(np.float32([1]))
        assert not compiles
        agent.learn()


@pytest.mark.parametrize("learner", [LeastSquaresLearner(), RecursiveLeastSquaresLearner()])
def test_a_resumed_agent_continues_as_if_never_stopped(learner, tmp_path):
    def restart_agent(agent):
        agent.save(tmp_path)
        return mg.Agent.load(tmp_path, learner=learner)

    runs = []
    for pause in restart_agent, lambda agent: agent:
        agent = pause(run_trials(pause(mg.Agent(learner, SPEC, seed=3)), [0.1, 0.2]))
        runs.append(run_trials(pause(run_trials(agent, [0.3], learn=False)), [0.4]).run())
    assert runs[0].results.equals(runs[1].results)
    assert runs[0].results.env_steps.tolist() == [6, 12, 24]
    jax.tree.map(np.testing.assert_array_equal, *(run.transitions(3) for run in runs))


def test_saving_never_overwrites_other_steps(tmp_path):
    run_trials(mg.Agent(LeastSquaresLearner(), SPEC), [0.1]).save(tmp_path)
    for other in (
        run_trials(mg.Agent(LeastSquaresLearner(), SPEC), [0.2, 0.3]),
        mg.Agent(LeastSquaresLearner(gain=2.0), SPEC),
    ):
        with pytest.raises(ValueError, match="choose another"):
            other.save(tmp_path)
    assert mg.load(tmp_path, learner=LeastSquaresLearner()).transitions(0).obs[0] == 0.1


def test_trials_end_at_termination_truncation_or_trial_steps():
    agent = mg.Agent(
        LeastSquaresLearner(), dataclasses.replace(SPEC, terminates=True, trial_steps=3)
    )
    for step in range(9):
        agent.observe([0], [1], 0, [2], terminated=step == 0, truncated=step == 2)
        if step == 6:
            agent.end_trial()
            agent.end_trial()
    data = agent.run().transitions(0)
    assert data.trial.tolist() == [1, 2, 2, 3, 3, 3, 4, 5, 5]
    assert data.terminated.nonzero()[0].tolist() == [0]


@pytest.mark.parametrize("learner", [LeastSquaresLearner, RecursiveLeastSquaresLearner])
def test_learning_in_mid_trial_improves_the_rest_of_that_trial(learner):
    agent, obs = mg.Agent(learner(ridge=0.0, noise=0.0), SPEC), np.array([0.2])
    for step in range(SPEC.trial_steps):
        action = agent.act(obs)
        agent.observe(obs, action, 0, obs := obs + 2 * action)
        if step in (0, 3):
            assert agent.learn()["env_steps"] == step + 1
    data = agent.run().transitions(0)
    assert data.trial.tolist() == [1] * 6 and abs(data.next_obs[0]) > 0.01
    np.testing.assert_allclose(data.next_obs[2:], 0, atol=1e-12)


def test_discrete_actions_are_integers_among_the_choices():
    agent = mg.Agent(LeastSquaresLearner(), dataclasses.replace(SPEC, discrete=True))
    action = agent.act([0])
    assert isinstance(action, np.integer) and action in (-1, 0, 1)
    agent.observe([0], action, 0, [0])
    with pytest.raises(ValueError, match=r"integers from .* got \[2"):
        agent.observe([0], 2, 0, [0])


def test_invalid_calls_are_rejected_and_lose_nothing():
    agent = mg.Agent(LeastSquaresLearner(ridge=0.0), SPEC)
    for call, cause in [
        (agent.learn, "nothing to learn"),
        (agent.policy, "no policy yet"),
        (lambda: agent.act([0, 0]), r"shape \(1,\)"),
        (lambda: agent.observe([0], [0], np.nan, [0]), "reward must not be NaN"),
        (lambda: agent.observe([0], [50], 0, [0]), r"action must be from .* got \[50"),
        (lambda: agent.observe([0], [0], None, [0]), "no reward function"),
        (lambda: agent.observe([0], [0], 0, [0], terminated=True), "terminates=True"),
    ]:
        with pytest.raises(ValueError, match=cause):
            call()
    agent.observe([0], [0], 0, [0])
    with pytest.raises(LearningError, match="could not be fitted"):
        agent.learn()
    agent.observe([0], [1], 0, [2])
    assert agent.learn().items() >= {"push": 2, "rows": 2}.items()


def test_train_return_is_that_of_whole_trials_wherever_updates_fall():
    agent = mg.Agent(LeastSquaresLearner(), SPEC)
    for step in range(1, 25):
        agent.observe([0], [1], step, [2])
        if step in (3, 6, 15, 24):
            agent.learn()
    returns = np.arange(1, 25).reshape(4, 6).sum(1)
    expected = [np.nan, returns[0], returns[1], returns[2:].mean()]
    np.testing.assert_array_equal(agent.run().results.train_return, expected)


def test_a_known_reward_replaces_a_missing_one():
    agent = mg.Agent(LeastSquaresLearner(reward=negative_distance), SPEC, seed=np.int64(3))
    agent.observe([0], [0.05], None, [0.1])
    assert agent.run().transitions(3).reward.tolist() == [-0.1]


def test_the_baseline_is_called_once_for_each_action_and_starts_the_rate_limit():
    calls = []

    def baseline_policy(obs):
        calls.append(obs[0])
        return 3 * obs

    spec = dataclasses.replace(SPEC, max_action_change=[0.25])
    agent = mg.Agent(IntegratingLearner(), spec, baseline_policy=baseline_policy)
    assert agent.act([0.5]) == 1  # clipped, but not limited against a neutral action
    agent.observe([0.5], [0.9], 0, [0.1])
    assert agent.act([0.1]) == pytest.approx(0.65) and calls == [0.5, 0.1]


def test_the_carry_advances_once_for_each_step():
    agent = mg.Agent(IntegratingLearner(), SPEC)
    assert agent.act([0.1]) == agent.act([0.1]) == 0.1
    agent.observe([0.1], [0.1], 0, [0.2])
    agent.observe([0.2], [0.5], 0, [0.3])  # an action of the caller's own
    agent.learn()
    assert agent.act([-0.9], explore=False) == pytest.approx(-0.6)  # a query leaves no trace
    assert agent.act([0.3]) == pytest.approx(0.6)
    agent.end_trial()
    greedy = [agent.act([obs], explore=False)[0] for obs in (0.1, 0.2, 0.2, 0.3)]
    assert greedy == pytest.approx([0.1, 0.3, 0.3, 0.6])  # a control loop that records nothing


@pytest.mark.parametrize("learner", [LeastSquaresLearner, IncrementalLearner])
def test_nothing_compiles_after_precompile_and_the_agent_is_unchanged(learner, compiles):
    agent = mg.Agent(learner(label="precompiled"), SPEC)
    agent.precompile(72)
    compiles.clear()
    results = run_trials(agent, np.linspace(-1, 1, 12)).run().results
    assert not compiles and results.env_steps.iloc[-1] == 72
    expected = run_trials(mg.Agent(learner(label="precompiled"), SPEC), np.linspace(-1, 1, 12))
    assert results.equals(expected.run().results)


def test_an_exported_policy_runs_without_this_package(tmp_path):
    policy = run_trials(mg.Agent(LeastSquaresLearner(), SPEC), [0.5]).policy()
    mg.export_policy(policy, tmp_path / "policy.jax")
    program = """
import sys; sys.modules["jaxmarl_gp"] = None
import jax, numpy, pathlib
policy = jax.export.deserialize(bytearray(pathlib.Path("policy.jax").read_bytes()))
with jax.enable_x64(True):
    print(policy.call(numpy.array([0.3]))[0].item())
"""
    printed = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path)
    assert float(printed) == pytest.approx(policy([0.3])[0], rel=1e-12)
