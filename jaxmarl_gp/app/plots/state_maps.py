"""Functions of the state over one or two of its dimensions, with the visited states."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np

from jaxmarl_gp.app.plots.figure import COLORS, Figure, get_state_labels, make_panels
from jaxmarl_gp.models.features import infer_feature_map
from jaxmarl_gp.training.run import Run
from jaxmarl_gp.types import Spec

GRID_SIZE = 48  # points along each dimension


class StateGrid(NamedTuple):
    """A grid over some dimensions of the visited box. The others are at their medians."""

    dims: tuple[int, ...]
    labels: list[str]  # of `dims`
    mesh: Sequence[np.ndarray]  # the coordinates along each of `dims`
    states: np.ndarray  # (n, state_dim), in which a cosine-sine pair is one angle
    obs: np.ndarray  # (n, state_dim)
    visited: np.ndarray  # (rows, len(dims))


def resolve_dims(spec: Spec, dims: Sequence[int] | None) -> tuple[int, ...]:
    """The validated dimensions; by default the first two."""
    dims = tuple(range(min(spec.state_dim, 2)) if dims is None else dims)
    if len(dims) not in (1, 2) or len(set(dims) & set(range(spec.state_dim))) != len(dims):
        raise ValueError(f"dims must be one or two of the {spec.state_dim} dimensions, got {dims}")
    return dims


def build_state_grid(
    run: Run, seed: int, dims: Sequence[int] | None, names: Sequence[str]
) -> StateGrid:
    dims, labels = resolve_dims(run.spec, dims), get_state_labels(run.spec, names)
    data = run.transitions(seed)
    with jax.enable_x64(True):
        feature_map = jax.jit(infer_feature_map, static_argnums=0)(run.spec, data.obs, data.valid)
        visited = np.asarray(feature_map.to_state(data.obs))
        low = np.where(feature_map.periodic, -np.pi, visited.min(0))
        high = np.where(feature_map.periodic, np.pi, visited.max(0))
        mesh = np.meshgrid(*(np.linspace(low[dim], high[dim], GRID_SIZE) for dim in dims))
        states = np.tile(np.median(visited, axis=0), (mesh[0].size, 1))
        states[:, dims] = np.stack(mesh, axis=-1).reshape(-1, len(dims))
        obs = np.asarray(feature_map.to_observation(jax.device_put(states)))
    return StateGrid(dims, [labels[dim] for dim in dims], mesh, states, obs, visited[:, dims])


def plot_state_maps(grid: StateGrid, maps: Mapping[str, np.ndarray]) -> Figure:
    """A panel for each named array (n,) of values at the grid's states."""
    figure, panels = make_panels(len(maps), (4.6, 3.6))
    for axes, (title, values) in zip(panels, maps.items(), strict=True):
        axes.set(xlabel=grid.labels[0], title=title)
        if len(grid.dims) == 1:
            axes.plot(grid.mesh[0], values, color=COLORS[0])
            ticks = grid.visited[:, 0], np.full(len(grid.visited), 0.02)
            axes.plot(*ticks, "|", color="black", transform=axes.get_xaxis_transform())
            continue
        colormap = "viridis" if title == "value" else "coolwarm"
        values = values.reshape(grid.mesh[0].shape)
        figure.colorbar(axes.pcolormesh(*grid.mesh, values, cmap=colormap, rasterized=True))
        axes.plot(*grid.visited.T, ".", color="black", ms=2.5)
        axes.set_ylabel(grid.labels[1])
    return figure
