"""A maze on a grid (Wang and Han 2008, section 3).

The state is (row, column), and the actions 0 to 3 move up, right, down and left. A move into a wall
or off the grid leaves the state unchanged, as does every move at the goal. The reward is
1 / (1 + L), where L is the city-block distance from the next cell to the goal.
"""

import collections
import dataclasses
import functools
from typing import Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmarl_gp.envs.base import Environment, StepResult
from jaxmarl_gp.types import Spec, Transitions

MOVES = ((-1, 0), (0, 1), (1, 0), (0, -1))

# The paper's maze is unavailable. In this one, greedy descent of the distance ends at a wall.
REFERENCE_MAZE = """
S....#....
.##..#..#.
.#......#.
...##.....
..........
.#..#####.
.#..#.....
....#..G#.
.#..#.....
......#...
"""


@dataclasses.dataclass(frozen=True)
class Gridworld(Environment):
    """Walk from the start to the goal. An episode is 3 shortest paths long, and at least 100 steps.

    Attributes:
        maze: A line for each row: `S` is the start, `G` the goal, `#` a wall, `.` free.
    """

    maze: str = REFERENCE_MAZE

    def __post_init__(self) -> None:
        rows = [row for line in self.maze.lstrip("\ufeff").splitlines() if (row := line.strip())]
        object.__setattr__(self, "maze", "\n".join(rows))
        if invalid := set("".join(rows)) - set("SG#."):
            raise ValueError(f"maze must be S, G, # and '.', no spaces, got {sorted(invalid)}")
        if self.maze.count("S") != 1 or self.maze.count("G") != 1:
            raise ValueError("maze must have exactly one start S and one goal G")
        for number, row in enumerate(rows, 1):
            if len(row) != len(rows[0]):
                raise ValueError(f"maze row {number} has {len(row)} cells, not {len(rows[0])}")
        if self.shortest_path is None:
            raise ValueError("this maze has no path from S to G")

    @classmethod
    def generate(cls, rows: int, columns: int, seed: int = 0, density: float = 0.3) -> Self:
        """A maze from corner to corner, whose random walls are removed until it has a path."""
        if min(rows, columns) < 1 or rows * columns < 2 or not 0 <= density <= 1:
            raise ValueError(
                "a maze requires rows × columns ≥ 2 and a density from 0 to 1, "
                f"got {rows} × {columns} and {density}"
            )
        draws = np.random.default_rng(seed).random((rows, columns))
        draws[0, 0] = draws[-1, -1] = 1
        while _compute_path_length(draws < density, (0, 0), (rows - 1, columns - 1)) is None:
            density *= 0.95
        cells = np.where(draws < density, "#", ".")
        cells[0, 0], cells[-1, -1] = "S", "G"
        return cls("\n".join(map("".join, cells)))

    @functools.cached_property
    def walls(self) -> np.ndarray:
        """Which cells (rows, columns) are blocked."""
        return np.array([list(row) for row in self.maze.split()]) == "#"

    @property
    def start(self) -> tuple[int, int]:
        return divmod(self.maze.index("S"), self.walls.shape[1] + 1)

    @property
    def goal(self) -> tuple[int, int]:
        return divmod(self.maze.index("G"), self.walls.shape[1] + 1)

    @functools.cached_property
    def shortest_path(self) -> int | None:
        """The fewest steps from the start to the goal."""
        return _compute_path_length(self.walls, self.start, self.goal)

    @property
    def spec(self) -> Spec:
        return Spec(
            state_dim=2,
            action_low=(0,),
            action_high=(len(MOVES) - 1,),
            trial_steps=max(100, 3 * (self.shortest_path or 0)),
            discrete=True,
            state_sizes=self.walls.shape,
            supports_set_state=True,
        )

    @property
    def eval_episodes(self) -> int:
        return 1  # the task is deterministic, so all episodes of a greedy policy are identical

    def reset(self, key: Array) -> tuple[Array, Array]:
        cell = jnp.array(self.start, float)
        return cell, cell

    def step(self, state: Array, action: Array, key: Array) -> StepResult:
        target = state + jnp.array(MOVES)[action[0].astype(int)]
        row, column = target.astype(int) + 1
        blocked = jnp.asarray(np.pad(self.walls, 1, constant_values=True))[row, column]
        cell = jnp.where(blocked | (self._compute_distance(state) == 0), state, target)
        return cell, cell, self.reward(state, action, cell), jnp.array(False)

    def reward(self, obs: Array, action: Array, next_obs: Array) -> Array:
        return 1 / (1 + self._compute_distance(next_obs))

    def judge(self, episode: Transitions) -> tuple[Array, Array]:
        steps_before_goal = jnp.sum(episode.valid & (self._compute_distance(episode.next_obs) > 0))
        length = episode.valid.sum()
        return (steps_before_goal < length).astype(float), jnp.minimum(
            steps_before_goal + 1, length
        ).astype(float)

    def _compute_distance(self, cell: Array) -> Array:
        return jnp.abs(cell - jnp.array(self.goal)).sum(-1)


def _compute_path_length(
    walls: np.ndarray, start: tuple[int, int], goal: tuple[int, int]
) -> int | None:
    """Breadth-first search; None if there is no path."""
    unvisited = {(row, column) for row, column in np.argwhere(~walls).tolist()} - {start}
    frontier = collections.deque([(start, 0)])
    while frontier:
        (row, column), steps = frontier.popleft()
        if (row, column) == goal:
            return steps
        neighbors = unvisited & {(row + down, column + right) for down, right in MOVES}
        unvisited -= neighbors
        frontier.extend((cell, steps + 1) for cell in neighbors)
    return None
