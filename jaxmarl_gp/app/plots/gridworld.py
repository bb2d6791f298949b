"""The maze with its regions and a path: Figure 2 of Wang and Han (2008)."""

from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.collections import LineCollection
from matplotlib.colors import to_rgba_array
from matplotlib.patches import Patch

from jaxmarl_gp.app.plots.figure import COLORS, Figure, make_panels
from jaxmarl_gp.envs.gridworld import Gridworld
from jaxmarl_gp.learners.mlpr import MLPRState
from jaxmarl_gp.training.run import Run


def maze(source: Gridworld | Run, seed: int | None = None) -> Figure:
    """A maze alone, or a run's maze with one seed's greedy path and regions.

    Lines are the splits of Table 1, and colors the merged regions.
    """
    env = source.env if isinstance(source, Run) else source
    if not isinstance(env, Gridworld):
        raise ValueError(f"only a gridworld has a maze, got {type(env).__name__}")
    figure, (axes,) = make_panels(size=(7.6, 4.6))
    image = np.ones((*env.walls.shape, 4))
    if isinstance(source, Run):
        seed = source.seeds[0] if seed is None else seed
        episode = source.episodes(seed, 1)
        rows, columns = np.vstack([episode.obs[0, :1], episode.next_obs[0]]).T
        handles = axes.plot(columns, rows, "--", color="black", label="greedy path")
        if isinstance(state := source.ready(seed), MLPRState):
            labels, weights = state.regions
            palette = to_rgba_array([*COLORS[:6], *colormaps["tab20"](range(20))], alpha=0.45)
            image = palette[labels % len(palette)]
            splits = LineCollection(
                _find_borders(state.unmerged_regions.labels), color="white", lw=2.5
            )
            axes.add_collection(splits)
            handles += [
                Patch(
                    color=palette[member % len(palette)],
                    label=_format_label(member, weights[member]),
                )  # type: ignore[misc]
                for member in np.unique(labels)
            ]
        figure.legend(handles=handles, loc="outside right upper", frameon=False)
    image[env.walls] = 0.25, 0.25, 0.25, 1
    axes.imshow(image, interpolation="nearest")
    for letter, (row, column) in {"S": env.start, "G": env.goal}.items():
        badge = {"boxstyle": "circle,pad=0.2", "facecolor": "white"}
        axes.text(column, row, letter, ha="center", va="center", weight="bold", bbox=badge)
    axes.set(xlabel="column", ylabel="row")
    return figure


def _format_label(member: int, weights: Any) -> str:
    shown = weights if len(weights) <= 4 else weights[[member]]
    return f"member {member + 1} ({', '.join(f'{weight:.2f}' for weight in shown)})"


def _find_borders(labels: Any) -> list[np.ndarray]:
    """The segments (2, 2), in image coordinates, between neighboring cells that differ."""
    edges = {0: [[-0.5, 0.5], [0.5, 0.5]], 1: [[0.5, -0.5], [0.5, 0.5]]}
    return [
        cell[::-1] + edge
        for axis, edge in edges.items()
        for cell in np.argwhere(np.diff(labels, axis=axis))
    ]
