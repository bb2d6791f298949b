import numpy as np
import pytest

import jaxmarl_gp as mg

ENV, LEARNER = mg.envs.MultiCartPole(), mg.PaperCPT()
K, ACTIONS = LEARNER.added, LEARNER.actions


@pytest.fixture(scope="module")
def runs():
    return [mg.train(LEARNER, ENV, trials=n, seeds=1, first_seed=1000) for n in (1, 2)]


def test_sample_set_starts_from_start_and_goal_and_grows_by_visited_states(runs):
    for trial, run in enumerate(runs):
        state, episode = run.record(1000).memory, run.transitions(1000).next_obs[:25]
        added = state.obs[state.valid][2 + trial * K :]
        assert len(np.unique(added, axis=0)) == K
        assert (added[:, None] == episode).all(-1).any(-1).all()
    np.testing.assert_array_equal(state.obs[:2], [runs[0].transitions(1000).obs[0], ENV.spec.goal])


def test_every_probe_counts_as_a_step(runs):
    sizes = 2 + K * np.arange(1, 3)
    np.testing.assert_array_equal(runs[1].results.env_steps, np.cumsum(25 + ACTIONS * sizes))


def test_a_trial_makes_one_backup(runs):
    """V_0 is one step's reward, and the pole needs more steps than these to swing up."""
    for trial, run in enumerate(runs, start=1):
        initial_value = run.record(1000).memory.values[0]
        assert initial_value == pytest.approx(-sum(0.96**k for k in range(trial + 1)), abs=0.3)


def test_reward_filter_tracks_a_reward_that_depends_on_a_companion(x64):
    tug, learner = mg.envs.Tug(), mg.PaperCPT(samples=16, rate=0.0, agents=2, support=32)
    run = mg.train(learner, tug, trials=60, seeds=1, evaluate_after=[60])
    state, actions = run.record(0).memory, np.linspace(-2, 2, ACTIONS)[:, None]
    expected = tug.expected_reward(state.obs[:, None], actions)
    # One team reward has the variance 4 · 0.1 · (mean stretch)² + 2 · 0.1².
    std = np.sqrt((0.4 * (-expected - 0.1) + 0.02) / 60)
    assert (np.abs(state.rewards[-1] - expected) < 4 * std).all()
    assert run.results.solved.iloc[-1] == 1


@pytest.mark.parametrize(
    ("learner", "env", "cause"),
    [
        (mg.PaperCPT(rate=1.5), ENV, "rate must be"),
        (mg.PaperCPT(added=0), ENV, "added must be"),
        (LEARNER, mg.envs.make("gymnasium:Pendulum-v1"), "set to any state"),
    ],
)
def test_invalid_config_raises_value_error(learner, env, cause):
    with pytest.raises(ValueError, match=cause):
        mg.train(learner, env)
