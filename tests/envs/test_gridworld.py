import jax
import numpy as np
import pytest
from scipy.sparse.csgraph import shortest_path

from jaxmarl_gp.envs import Gridworld

pytestmark = pytest.mark.usefixtures("x64")
UP, RIGHT, DOWN, LEFT = range(4)


def test_moves_walls_edges_and_rewards():
    env, key = Gridworld("S#G\n..."), jax.random.key(0)
    state, cells, rewards = env.reset(key)[0], [], []
    for action in UP, RIGHT, LEFT, DOWN, RIGHT, RIGHT, UP, DOWN:
        state, obs, reward, terminated = env.step(state, np.array([action], float), key)
        assert not terminated
        cells.append(tuple(obs.tolist()))
        rewards.append(float(reward))
    assert cells == [(0, 0), (0, 0), (0, 0), (1, 0), (1, 1), (1, 2), (0, 2), (0, 2)]
    np.testing.assert_allclose(rewards, [1 / 3, 1 / 3, 1 / 3, 1 / 4, 1 / 3, 1 / 2, 1, 1])


def test_reference_maze_requires_a_detour():
    env = Gridworld()
    assert env.shortest_path > np.abs(np.subtract(env.goal, env.start)).sum()


@pytest.mark.parametrize("size", [(1, 2), (3, 9), (12, 12)])
def test_generated_mazes_are_seeded_and_solvable(size):
    for seed in range(10):
        env = Gridworld.generate(*size, seed, density=0.45)
        assert env == Gridworld.generate(*size, seed, density=0.45)
        free = np.argwhere(~env.walls)
        neighbors = np.abs(free[:, None] - free).sum(-1) == 1
        assert env.shortest_path == shortest_path(neighbors, indices=0)[-1]


def test_maze_ignores_bom_indentation_and_blank_lines():
    assert Gridworld("\ufeff  S#.\r\n\r\n\t..G \r\n") == Gridworld("S#.\n..G")


@pytest.mark.parametrize(
    ("maze", "cause"),
    [
        ("", "exactly one start"),
        ("S.G\n.G.", "exactly one start"),
        ("S.x\n..G", r"\['x'\]"),
        ("S..\n.G", "row 2 has 2 cells"),
        ("S#G", "no path"),
        ("S G\n# #", "spaces"),
    ],
)
def test_invalid_maze_raises_value_error(maze, cause):
    with pytest.raises(ValueError, match=cause):
        Gridworld(maze)
