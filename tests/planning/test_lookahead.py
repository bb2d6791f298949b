"""The default planner on true dynamics, where the optimum is known."""

import dataclasses

import jax
import numpy as np
import pytest
import scipy.linalg

import jaxmarl_gp as mg
from jaxmarl_gp.action_encoding import decode_action, encode_action
from jaxmarl_gp.buffer import pack
from jaxmarl_gp.planning import Experience, LookaheadPlanner, Objective, Query
from tests.transitions import GUIDE_SPEC, build_transitions

pytestmark = pytest.mark.usefixtures("x64")
GAIN, ACTION_COST, DISCOUNT = 0.5, 0.4, 0.9


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Integrator(mg.models.FittedModel):
    spec: mg.Spec

    def predict(self, state, action):
        if self.spec.discrete:
            action = action[2:] - action[:1]
        return mg.models.Prediction(state + GAIN * action, 0 * state, 0 * state)


def compute_reward(obs, action, next_obs):
    """The best action for one step alone is zero, so a good policy must look ahead."""
    return -(obs**2 + ACTION_COST * action**2)


def run_episode(spec, horizon, start):
    """The observations and actions (trial_steps,) of the greedy policy."""
    model, objective = Integrator(spec), Objective(reward=compute_reward, discount=DISCOUNT)
    obs, action = np.random.default_rng(0).uniform(-1.2, 1.2, (2, 128))
    action = action.round() if spec.discrete else action.clip(-1, 1)
    data = build_transitions(obs, action, compute_reward(obs, action, None), obs + GAIN * action)
    experience = jax.jit(Experience.from_transitions)(model, pack(data))
    planner = LookaheadPlanner(horizon=horizon, samples=32)
    empty = jax.jit(planner.init)(model, objective)
    plan, info = planner.plan(model, objective, empty, experience, jax.random.key(0))
    assert info["status"] == mg.Status.OK

    @jax.jit
    def simulate(plan, state):
        neutral = encode_action(spec, spec.neutral_action)
        zeros, ones = 0 * neutral, np.ones(len(neutral))

        def advance(carry, step):
            state, carry = carry
            query = Query(state, step, neutral, False, zeros, -ones, ones, 0 * state)
            action, carry = planner.select_action(model, objective, plan, carry, query)
            return (model.predict_mean(state, action), carry), (state, decode_action(spec, action))

        carry = planner.init_carry(model, objective, plan)
        return jax.lax.scan(advance, (state, carry), np.arange(spec.trial_steps))[1]

    return np.squeeze(simulate(plan, np.array([start])))


@pytest.mark.parametrize(("horizon", "tolerance"), [(0, 0.02), (1, 0.02), (25, 1e-3)])
def test_policy_attains_the_riccati_cost(horizon, tolerance):
    root = DISCOUNT**0.5
    optimum = 0.8**2 * scipy.linalg.solve_discrete_are(root, root * GAIN, 1, ACTION_COST).item()
    obs, action = run_episode(GUIDE_SPEC, horizon, 0.8)
    cost = -compute_reward(obs, action, None) @ DISCOUNT ** np.arange(len(obs))
    assert cost == pytest.approx(optimum, rel=tolerance)


def test_ilqr_selects_the_optimal_discrete_actions():
    action = run_episode(dataclasses.replace(GUIDE_SPEC, discrete=True), 25, 1.1)[1]
    assert action.tolist() == [-1, -1] + [0] * 8
