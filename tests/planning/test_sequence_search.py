import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmarl_gp as mg
from jaxmarl_gp.action_encoding import decode_action, encode_action
from jaxmarl_gp.planning.ilqr import OptimalControlProblem
from jaxmarl_gp.planning.sequence_search import requires_search, search_sequence

pytestmark = pytest.mark.usefixtures("x64")
SPEC = mg.Spec(state_dim=2, action_low=[-1, -1], action_high=[1, 1], trial_steps=4, discrete=True)
LANDMARKS, STEPS = np.array([0.0, 3.0]), 4


def compute_reward(positions):
    """Minus the distance from each landmark to the nearest of two agents on a line."""
    return -abs(positions[..., None] - LANDMARKS).min(-2).sum(-1)


@jax.jit
def search(start, key):
    problem = OptimalControlProblem(
        step=lambda x, u: x + decode_action(SPEC, u),
        stage_reward=lambda x, u, y, _: (compute_reward(y), jnp.ones(())),
        assess_risk=lambda x, u: (jnp.zeros(()), jnp.ones(())),
        terminal_value=lambda x: jnp.zeros(()),
        subtract=jnp.subtract,
        get_bounds=None,
        state_scale=np.ones(2),
    )
    idle = encode_action(SPEC, jnp.zeros((STEPS, 2)))
    return decode_action(SPEC, search_sequence(problem, SPEC, idle, start, key, 10))


@pytest.mark.parametrize("start", [(1.0, -2.0), (0.0, 0.0)])
def test_search_equals_enumeration_where_one_agent_is_nearest_to_both_landmarks(start):
    sequences = np.reshape(list(itertools.product([-1, 0, 1], repeat=2 * STEPS)), (-1, STEPS, 2))
    expected = compute_reward(start + sequences.cumsum(1)).sum(1).max()
    actions = np.asarray(search(np.array(start), jax.random.key(0)))
    assert compute_reward(start + actions.cumsum(0)).sum() == expected


def test_three_choices_are_relaxed_and_more_are_searched():
    single = mg.Spec(state_dim=2, action_low=-1, action_high=1, trial_steps=4, discrete=True)
    assert requires_search(SPEC) and not requires_search(single)
