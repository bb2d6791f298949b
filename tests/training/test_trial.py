"""What happens inside a trial, by every route."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from pandas.testing import assert_frame_equal

import jaxmarl_gp as mg
from jaxmarl_gp.buffer import concatenate, make_empty, pack
from jaxmarl_gp.protocols import Probes
from jaxmarl_gp.training import evaluation
from tests.tiny import (
    HostLine,
    IncrementalLearner,
    IntegratingLearner,
    LeastSquaresLearner,
    Line,
    LineSimulator,
    RecursiveLeastSquaresLearner,
)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class RecursiveIncrementalLearner(IncrementalLearner):
    keeps_history = False


@pytest.mark.parametrize(
    ("learner", "env", "chunk"),
    [
        (IncrementalLearner, Line(), 1),
        (IncrementalLearner, Line(), 2),
        (IncrementalLearner, HostLine(), 1),
        (RecursiveIncrementalLearner, Line(), 1),
    ],
)
def test_updates_inside_a_trial_change_its_later_actions(learner, env, chunk):
    run = mg.train(learner(noise=0.0), env, trials=1, seeds=2, chunk=chunk)
    data = run.transitions(1)
    squares = np.cumsum(data.action[:, 0] ** 2)
    push = 2 * squares / (squares + 0.1)  # the estimate from the first 1, 2, ... steps
    expected = np.clip(-data.obs[1:, 0] / push[[0, 0, 0, 3, 3]], -1, 1)
    np.testing.assert_allclose(data.action[1:, 0], expected, rtol=1e-12)
    (row,) = run.results.query("seed == 1").itertuples()
    assert (row.push, row.train_return) == pytest.approx((push[5], data.reward.sum()))


def test_no_update_follows_the_last_one_of_an_episode_that_terminated():
    row_counts = []

    @jax.tree_util.register_dataclass
    @dataclasses.dataclass(frozen=True)
    class CountingLearner(IncrementalLearner):
        def update(self, spec, state, data, key):
            row_counts.append(int(data.valid.sum()))  # possible only because it is not traced
            return super().update(spec, state, data, key)

    mg.train(CountingLearner(), Line(position_limit=0.0), trials=1, seeds=1, evaluate_after=[])
    assert row_counts == [1]


@pytest.mark.parametrize(
    ("env", "chunk"), [(Line(), 1), (Line(position_limit=1.5), 4), (HostLine(), 1)]
)
def test_max_steps_truncates_the_last_trial_and_evaluates_it(env, chunk, tmp_path):
    options = {"seeds": 4, "chunk": chunk, "evaluate_after": []}
    run = mg.train(LeastSquaresLearner(), env, trials=10**5, max_steps=8, out=tmp_path, **options)
    last = ~run.results.duplicated("seed", keep="last")
    assert run.results.rows[last].tolist() == run.results.env_steps[last].tolist() == [8] * 4
    assert run.results.eval_return.notna().equals(last) and not run.unfinished
    unlimited = mg.train(LeastSquaresLearner(), env, trials=8, **options)
    for seed in run.seeds:
        np.testing.assert_array_equal(
            run.transitions(seed).obs, unlimited.transitions(seed).obs[:8]
        )


LIMITED_SPEC = dataclasses.replace(Line().spec, state_high=[0.2], max_action_change=[0.25])


class LimitedLine(Line):
    spec = LIMITED_SPEC


class LimitedHostLine(HostLine):
    spec = LIMITED_SPEC


@pytest.mark.parametrize("env", [LimitedLine(), LimitedHostLine()])
def test_actions_obey_the_rate_limit_and_violations_are_counted(env):
    run = mg.train(IntegratingLearner(), env, trials=3, seeds=1)
    data, episodes = run.transitions(0), run.episodes(0)
    for actions in data.action.reshape(3, 6), episodes.action[..., 0]:
        assert 0.2499 < abs(np.diff(actions, prepend=0)).max() <= 0.25
    expected = (data.next_obs > 0.2).reshape(3, 6).sum(1).cumsum()
    assert run.results.violations.tolist() == expected.tolist() and expected[-1] > 0
    assert run.results.eval_violations.iloc[-1] == (episodes.next_obs > 0.2).sum() > 0
    controller = run.policy(0).make_controller()
    np.testing.assert_allclose([controller(obs) for obs in episodes.obs[2]], episodes.action[2])


def test_a_controller_holds_the_history_that_a_policy_call_lacks():
    policy = mg.train(IntegratingLearner(), Line(), trials=1, seeds=1).policy(0)
    limited = mg.train(LeastSquaresLearner(), LimitedLine(), trials=1, seeds=1).policy(0)
    for stateful in policy, limited:
        with pytest.raises(ValueError, match="make_controller"):
            stateful([0.1])
    first, second = policy.make_controller(), policy.make_controller()
    assert [first([0.25]), second([0.125]), first([0.5])] == [0.25, 0.125, 0.75]
    assert limited.make_controller()([-1], previous_action=[-0.5]) == pytest.approx(-0.25)


ACCOMPANIED_SPEC = dataclasses.replace(
    Line().spec, companion_seats=[1], companion_low=[0], companion_high=[1]
)


class AccompaniedLine(Line):
    spec = ACCOMPANIED_SPEC

    def get_companion_action(self, state, key):
        return jax.random.uniform(key, (1,))

    def step(self, state, action, key):
        return super().step(state + self.get_companion_action(state, key), action, key)


class AccompaniedSimulator(LineSimulator):
    def get_companion_action(self):
        return self.companion_action

    def step(self, action):
        self.companion_action = np.cos(self.x) ** 2
        return super().step(action + self.companion_action / 2)


class AccompaniedHostLine(HostLine):
    spec = ACCOMPANIED_SPEC

    def open(self):
        return AccompaniedSimulator()


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ObservingLearner(LeastSquaresLearner):
    """Reports by name whether the last trial is even or odd."""

    observe_actions = True

    def get_labels(self):
        return {"parity": ("even", "odd")}

    def update(self, spec, state, data, key):
        state, info = super().update(spec, state, data, key)
        return state, info | {"parity": data.trial.max() % 2}


@pytest.mark.parametrize("env", [AccompaniedLine(), AccompaniedHostLine()])
def test_companion_actions_and_labels_are_recorded(env, tmp_path):
    for trials in (1, 2):
        run = mg.train(ObservingLearner(), env, trials=trials, seeds=1, out=tmp_path)
    data = run.transitions(0)
    np.testing.assert_allclose(data.next_obs - data.obs - 2 * data.action, data.companion_action)
    assert run.results.parity.tolist() == ["odd", "even"]
    agent = mg.Agent.load(tmp_path, learner=ObservingLearner())
    with pytest.raises(ValueError, match="companion_action is required"):
        agent.observe([0], [0], 0, [0.5])
    agent.observe([0], [0], 0, [0.5], companion_action=[0.5])
    assert agent.learn()["parity"] == "odd"
    assert agent.run().transitions(0).companion_action[-1] == 0.5


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ProbingLearner(RecursiveLeastSquaresLearner):
    """After its episode it probes at 1 and at 3."""

    runs_episode = True

    def select_probes(self, spec, state, episode, key):
        obs = jnp.arange(4.0)[:, None]
        return state, Probes(obs, jnp.ones((4, 1)), obs[:, 0] % 2 == 1)


@pytest.mark.parametrize("chunk", [1, 2])
def test_probes_follow_the_episode_and_count_as_steps(chunk, tmp_path):
    options = {"seeds": 2, "chunk": chunk, "max_steps": 15, "out": tmp_path}
    first = mg.train(ProbingLearner(), AccompaniedLine(), trials=1, **options).transitions(0)
    assert first.obs[6:, 0].tolist() == [1, 3] and first.companion_action is None
    run = mg.train(ProbingLearner(), AccompaniedLine(), trials=3, **options)
    assert run.results.env_steps.tolist() == [8, 15] * 2 and run.transitions(0).obs[-1] == 1


def test_evaluation_in_batches_gives_the_same_episodes(monkeypatch):
    run = mg.train(LeastSquaresLearner(), Line(), trials=1, seeds=1)
    episodes, scores = run.episodes(0), run.evaluate()
    monkeypatch.setattr(evaluation, "MAX_BATCH_EPISODES", 7)
    np.testing.assert_allclose(run.episodes(0).obs, episodes.obs)
    assert_frame_equal(run.evaluate(), scores)
    with pytest.raises(ValueError, match="episodes would need about"):
        run.episodes(0, count=10**10)


def test_replan_learns_again_from_the_same_transitions():
    run = mg.train(LeastSquaresLearner(), Line(), trials=2, seeds=2)
    replanned = run.replan(LeastSquaresLearner(ridge=0.0))
    assert replanned.results.push.tolist() == pytest.approx([2, 2])
    assert replanned.evaluate().solved.tolist() == [1, 1]


@pytest.mark.parametrize("convert", [np.asarray, jnp.asarray])
def test_pack_moves_the_valid_rows_to_the_front(convert):
    rng = np.random.default_rng(0)
    for probability in (0, 0.3, 0.7, 1):
        valid = rng.random(6) < probability
        reward = np.where(valid, rng.integers(1, 99, 6), np.nan)
        data = dataclasses.replace(make_empty(Line().spec, 6), reward=reward, valid=valid)
        packed = pack(concatenate(None, *[jax.tree.map(convert, data)] * 2), 14)
        expected = np.pad(np.tile(reward[valid], 2), (0, 14 - 2 * valid.sum()))
        np.testing.assert_array_equal(packed.reward, expected)
        np.testing.assert_array_equal(packed.valid, expected > 0)
