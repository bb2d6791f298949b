import importlib

import numpy as np
import pytest

from tests.conftest import SCRIPTS
from tests.envs.counters import run_episode


@pytest.fixture
def simple_spread(monkeypatch):
    monkeypatch.syspath_prepend(SCRIPTS)
    return importlib.import_module("simple_spread")


@pytest.mark.parametrize("library", ["jaxmarl", "pettingzoo"])
def test_scripted_policy_beats_random_policy_beside_its_companion(simple_spread, library):
    random, scripted = simple_spread.measure_baselines(simple_spread.make_env(library), repeats=1)
    assert random < 1.5 * scripted < 0


def test_script_assigns_landmarks_by_distance(simple_spread):
    agents, landmarks = np.array([[-1.0, 0], [1, 0]]), np.array([[1.0, -0.5], [-1, 0.5]])
    views = [np.r_[0, 0, own, (landmarks - own).ravel(), np.zeros(4)] for own in agents]
    up, down = 4, 3
    assert simple_spread.select_scripted_actions(np.concatenate(views)).tolist() == [up, down]


def test_known_reward_matches_the_library_for_four_agents(simple_spread):
    rows = run_episode(simple_spread.make_env("pettingzoo", 4, team=True), [1, 2, 3, 4], steps=3)
    rewards = [simple_spread.compute_reward(None, None, obs) for obs in rows.next_obs]
    np.testing.assert_allclose(rewards, rows.reward, rtol=1e-5)
