import gymnasium
import numpy as np
import pytest

import jaxmarl_gp as mg
from jaxmarl_gp.envs import Gridworld
from jaxmarl_gp.learners import LEARNERS


@pytest.fixture(scope="module")
def runs():
    names = "mlpr", "q-average", "q-learning"
    return {
        name: mg.train(LEARNERS[name](), Gridworld(), seeds=2, first_seed=1000) for name in names
    }


def get_final_results(run):
    return run.results.query("trial == 5")


def test_weighting_by_region_beats_equal_weights_on_the_same_budget(runs):
    for run in runs.values():
        assert (run.results.env_steps == 100 * run.results.trial).all()
    weighted, equal = get_final_results(runs["mlpr"]), get_final_results(runs["q-average"])
    assert weighted.solved.mean() >= 0.8
    assert weighted.eval_return.mean() >= 1.31 * equal.eval_return.mean()


def test_one_learner_with_every_sample_follows_a_shortest_path(runs):
    assert (get_final_results(runs["q-learning"]).steps_to_goal == Gridworld().shortest_path).all()


def test_the_baseline_weights_equally_and_mlpr_does_not(runs):
    np.testing.assert_allclose(runs["q-average"].record(1000).memory.regions.cell_weights, 1 / 3)
    for seed in runs["mlpr"].seeds:
        state = runs["mlpr"].record(seed).memory
        assert 2 <= state.regions.region_count <= state.unmerged_regions.region_count <= 5
        leaders = state.regions.labels.ravel()
        assert (state.samples.member == leaders).any(0).mean() > 0.95


@pytest.mark.parametrize(
    ("name", "options", "best"),
    [("CliffWalking-v1", {}, -13), ("FrozenLake-v1", {"is_slippery": False}, 1)],
)
def test_mlpr_learns_gymnasiums_discrete_tasks_from_episodes(name, options, best):
    env = mg.envs.from_gymnasium(lambda: gymnasium.make(name, **options), eval_episodes=1)
    run = mg.train(mg.MLPR(kept=8), env, trials=80, seeds=1, evaluate_after=[80])
    assert run.results.eval_return.iloc[-1] == best


@pytest.mark.parametrize(
    ("learner", "env", "cause"),
    [
        (mg.MLPR(), mg.envs.MultiCartPole(), "discrete states"),
        (mg.MLPR(members=0), Gridworld(), "members must be"),
        (mg.MLPR(discount=1.0), Gridworld(), "discount must be"),
        (mg.MLPR(members=1000, kept=1000), Gridworld(), "over the limit"),
    ],
)
def test_invalid_config_raises_value_error(learner, env, cause):
    with pytest.raises(ValueError, match=cause):
        mg.train(learner, env)
