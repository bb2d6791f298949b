"""Every learner gives the same run by every route: vmapped, looped, stored and resumed."""

import dataclasses

import jax
import numpy as np
import pytest
from pandas.testing import assert_frame_equal

import jaxmarl_gp as mg
from jaxmarl_gp.learners import LEARNERS
from tests.tiny import LeastSquaresLearner, Line


class GuideLine(Line):
    """It has the spec of the guides' examples, and so shares their compiled programs."""

    spec = mg.Spec(state_dim=1, action_low=[-1], action_high=[1], trial_steps=10)


class GoalLine(Line):
    spec = dataclasses.replace(Line().spec, goal=[0])


class TeamLine(Line):
    spec = dataclasses.replace(Line().spec, action_low=[-1, -1], action_high=[1, 1], seats=[1, 1])

    def step(self, state, action, key):
        return super().step(state, action.mean(keepdims=True), key)


MAZE = mg.envs.Gridworld("S.\n.G")
CASES = {
    "cpt": ({}, GuideLine(push=0.5)),
    "cpt-paper": ({"support": 16}, GoalLine()),
    "dil": ({"centres": 8, "buffer": 16}, Line()),
    "lqr": ({}, Line()),
    "mlpr": ({}, MAZE),
    "q-average": ({}, MAZE),
    "q-learning": ({}, MAZE),
    "team": ({"member": LeastSquaresLearner(), "opening": 1}, TeamLine()),
}


def test_every_learner_that_acts_has_a_case():
    assert set(LEARNERS) - set(CASES) == {"identification"}


@pytest.mark.parametrize("name", CASES)
def test_every_route_gives_the_same_run(name, tmp_path):
    settings, env = CASES[name]
    learner = (LEARNERS.get(name) or mg.Team)(**settings)
    options = {"seeds": 2, "chunk": 1}
    looped = mg.train(learner, env, trials=2, **options)
    assert looped.failures.empty and looped.results.eval_return.notna().all()

    for trials in (1, 2):
        mg.train(learner, env, trials=trials, out=tmp_path, **options)
    resumed = mg.load(tmp_path, learner=learner if name == "team" else None)
    assert_frame_equal(resumed.results, looped.results, rtol=1e-9)
    for obs in looped.transitions(1).obs[:2]:
        actions = [run.policy(1).make_controller()(obs) for run in (resumed, looped)]
        np.testing.assert_allclose(*actions, atol=1e-9)

    keys = np.array([[0, 0], [0, 1]], np.uint32)
    state, metrics = jax.jit(jax.vmap(mg.make_train(learner, env, trials=2)))(keys)
    mapped = mg.Run.from_state(learner, env, state, metrics)
    assert list(mapped.results) == list(looped.results) and mapped.failures.empty
    columns = ["env_steps", "train_return", "eval_return"]
    np.testing.assert_allclose(mapped.results[columns], looped.results[columns], 1e-3, 1e-3)
