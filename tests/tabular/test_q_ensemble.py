import jax
import numpy as np
import pytest

from jaxmarl_gp.tabular import q_ensemble
from jaxmarl_gp.tabular.q_ensemble import TabularReplayBuffer

pytestmark = pytest.mark.usefixtures("x64")
insert_samples = jax.jit(q_ensemble.insert_samples)


def build_buffer(rows, slots, actions, states):
    """Rows of (member, state, action, reward, next_state, nonterminal)."""
    member, state, action, *rest = map(np.array, zip(*rows, strict=True))
    return insert_samples(
        q_ensemble.init_buffer(slots, actions, states),
        TabularReplayBuffer(member, *rest),
        action,
        state,
    )


def test_buffer_keeps_newest_samples_of_each_pair():
    rng, samples = np.random.default_rng(0), q_ensemble.init_buffer(3, 2, 4)
    expected = {(action, state): [] for action in range(2) for state in range(4)}
    for _ in range(5):
        member, action, state = (rng.integers(*bounds, 12) for bounds in ((-1, 2), (0, 2), (0, 4)))
        reward = np.where(member < 0, np.nan, rng.random(12))
        samples = insert_samples(
            samples, TabularReplayBuffer(member, reward, state, member > 0), action, state
        )
        for row in np.flatnonzero(member >= 0):
            expected[action[row], state[row]].insert(0, reward[row])
        rewards, valid = np.asarray(samples.reward), np.asarray(samples.valid)
        for pair, newest_first in expected.items():
            assert list(rewards[:, *pair][valid[:, *pair]]) == newest_first[:3]


def test_one_member_solves_the_forest_mdp():
    """The example of pymdptoolbox: the action `wait` resets the state with probability 0.1."""
    wait = [
        (0, state, 0, 4.0 * (state == 2), 0 if year == 0 else min(state + 1, 2), True)
        for state in range(3)
        for year in range(10)
    ]
    terminal_rows = [(0, state, 1, float(state), 0, True) for state in range(3)]
    q = q_ensemble.run_q_iteration(
        build_buffer(wait + terminal_rows, 10, 2, 3), np.ones((3, 1)), 0.9, 0.0, 300
    )
    np.testing.assert_allclose(q.max(0), [26.244, 29.484, 33.484], atol=1e-6)


def test_the_ensemble_is_the_weighted_sum_of_the_members_tables():
    rng = np.random.default_rng(1)
    columns = [rng.integers(0, high, 30) for high in (3, 5, 2, 9, 5)]
    samples = build_buffer(zip(*columns, rng.random(30) < 0.8, strict=True), 4, 2, 5)
    weights = rng.dirichlet(np.ones(3), 5)
    q = q_ensemble.run_q_iteration(samples, weights, 0.8, -1.0, 200)
    tables = q_ensemble.compute_member_tables(
        samples, 3, samples.compute_targets(q.max(0), 0.8), -1.0
    )
    np.testing.assert_allclose(q, np.einsum("sm,mas->as", weights, tables))


@pytest.mark.parametrize("goal_reward", [0.0, 1.0])
def test_member_errors_penalize_unvisited_pairs(goal_reward):
    """Under a sparse reward an empty table has no Bellman residual, and never changes."""
    rows = [(0, state, 0, goal_reward * (state == 2), state, True) for state in range(3)]
    samples = build_buffer([*rows, (0, 2, 0, 0.0, 2, True)], 2, 1, 3)
    errors = q_ensemble.compute_member_errors(samples, 2, samples.compute_targets(np.zeros(3), 0.9))
    np.testing.assert_allclose(errors, [[0, 1], [0, 1], [0.5 * goal_reward, 2]])
