"""The update schedule and the data of team members, most of which have known answers."""

import dataclasses

import numpy as np
import pytest

import jaxmarl_gp as mg
from jaxmarl_gp.buffer import select_rows
from tests.tiny import LeastSquaresLearner, Line, RecursiveLeastSquaresLearner
from tests.transitions import build_transitions


@dataclasses.dataclass(frozen=True)
class SharedLine(Line):
    """Two agents push on one point, with a strength of 2 and of 1."""

    @property
    def spec(self):
        bounds = {"action_low": (-1, -1), "action_high": (1, 1), "seats": (1, 1)}
        return dataclasses.replace(super().spec, **bounds)

    def step(self, state, action, key):
        return super().step(state, action[:1] + action[1:] / 2, key)


def estimate_pushes(team, trials):
    """Each agent's newest estimate of its push (trials, 2), and the last run."""
    runs = [mg.train(team, SharedLine(), trials=t + 1, seeds=1) for t in range(trials)]
    return np.array([[state.push for state in run.ready(0).latest.states] for run in runs]), runs[
        -1
    ]


@pytest.mark.parametrize(
    ("settings", "replanned"),
    [
        ({"turns": True, "opening": 1}, [[1, 0], [0, 1], [1, 0]]),
        ({"turns": True, "opening": 2, "schedule": (1, 1, 0)}, [[1, 1], [0, 1], [0, 1]]),
        ({"opening": 1}, [[1, 1]] * 3),
    ],
)
def test_agents_replan_on_schedule(settings, replanned):
    pushes, _ = estimate_pushes(
        mg.Team(member=RecursiveLeastSquaresLearner(), **settings), trials=4
    )
    assert (np.diff(pushes, axis=0) != 0).tolist() == replanned


def test_an_agent_learns_from_its_own_actions_in_the_last_trials():
    pushes, run = estimate_pushes(mg.Team(member=LeastSquaresLearner(), window=2), trials=3)
    data = run.transitions(0)
    recent = select_rows(data, data.trial > 1)
    assert recent.trial.tolist() == [2] * 6 + [3] * 6
    change = (recent.next_obs - recent.obs)[:, 0]
    for agent, own in enumerate(recent.action.T):
        assert pushes[-1, agent] == pytest.approx(own @ change / (own @ own + 0.1))
        assert run.model(0, agent=agent).push == pushes[-1, agent]
        assert run.policy(0, agent=agent)([0.3]) == run.policy(0)([0.3])[agent]


def observe_episode(agent, rewards, learn_after=()):
    """An episode from x = 0 in which both agents push alike, with these rewards."""
    x = np.zeros(1)
    for step, reward in enumerate(rewards, start=1):
        action = np.full(2, 0.5 * (-1) ** step)
        agent.observe(x, action, reward, x := x + 3 * action[0], truncated=step == len(rewards))
        if step in learn_after:
            agent.learn()


def get_best_trials(agent):
    return agent.run().ready(0).best.last_trials.tolist()


def test_a_first_update_on_several_episodes_acts_by_what_it_learned():
    agent = mg.Agent(mg.Team(member=LeastSquaresLearner()), SharedLine().spec)
    for _ in range(3):
        observe_episode(agent, -np.arange(6.0))
    agent.learn()
    np.testing.assert_allclose(agent.policy()([0.3]), -0.1, rtol=0.05)


def test_the_greedy_team_is_the_one_with_the_best_complete_trial():
    agent, rewards = (
        mg.Agent(mg.Team(member=LeastSquaresLearner()), SharedLine().spec),
        np.arange(6),
    )
    for scale in -3, -2, -1, -2:
        observe_episode(agent, scale * rewards, learn_after=[6])
    assert get_best_trials(agent) == [2, 2]  # the policy that ran trial 3
    observe_episode(agent, -5 * rewards[:2], learn_after=[2])  # cut short, so its cost is low
    assert get_best_trials(agent) == [2, 2]
    observe_episode(agent, -5 * rewards, learn_after=[2, 6])  # no single policy earned this
    assert get_best_trials(agent) == [6, 6]


@dataclasses.dataclass(frozen=True)
class TeamFactory(LeastSquaresLearner):
    def specialize(self, spec):
        return mg.Team(member=LeastSquaresLearner())


def test_fit_learns_from_every_episode_unless_a_window_is_given():
    actions, episodes = np.random.default_rng(0).uniform(-1, 1, (40, 2)), 1 + np.arange(40) // 2
    data = build_transitions(np.zeros(40), actions, -1, actions @ [2, 1], trial=episodes)
    options = {"spec": SharedLine().spec, "validate": False}
    assert mg.fit(data, learner=TeamFactory(), **options).results.rows.item() == 40
    team = mg.Team(member=LeastSquaresLearner(), window=3)
    assert mg.fit(data, learner=team, **options).results.rows.item() == 6


def test_the_default_learner_becomes_a_team_unless_it_is_central():
    spec = mg.envs.make("multi-cart-pole-team").spec
    assert isinstance(mg.CPT().specialize(spec).member, mg.CPT)
    assert mg.CPT(central=True).specialize(spec) == mg.CPT(central=True)
    assert mg.CPT(observe_actions=True).specialize(spec) == mg.CPT(observe_actions=True)


def test_cpt_team_stores_a_small_file_and_a_model_per_agent(tmp_path):
    env = mg.envs.make("multi-cart-pole-team")
    trained = mg.train(mg.CPT(), env, trials=2, seeds=1, out=tmp_path)
    assert trained.failures.empty
    assert max(path.stat().st_size for path in tmp_path.rglob("*")) < 1e6

    run = mg.load(tmp_path)
    data, agents = run.transitions(0), range(env.spec.action_dim)
    means = [run.model(0, agent=i).predict(data.obs, data.action[:, i])[0] for i in agents]
    for agent, mean in enumerate(means):
        velocity = 3 + 2 * agent  # of the agent's own cart
        change = (data.next_obs - data.obs)[:, velocity]
        assert (mean - data.next_obs)[:, velocity].std() < 0.8 * change.std()
    assert not np.allclose(means[0], means[1])
    with pytest.raises(ValueError, match="pass agent="):
        run.model(0)


def test_a_schedule_with_an_unknown_agent_raises_value_error():
    with pytest.raises(ValueError, match="agent must be from 0 to 1, got 2"):
        mg.train(mg.Team(member=RecursiveLeastSquaresLearner(), schedule=(0, 2)), SharedLine())
