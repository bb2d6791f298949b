"""Figures that need no display and leave matplotlib's global state alone."""

import io
from collections.abc import Sequence
from typing import Any

import matplotlib.figure
from matplotlib.axes import Axes

from jaxmarl_gp.types import Spec

# Okabe and Ito's colors, which color-blind readers can tell apart.
COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")


class Figure(matplotlib.figure.Figure):
    """A matplotlib figure that a notebook shows without pyplot."""

    def _repr_png_(self) -> bytes:
        image = io.BytesIO()
        self.savefig(image, format="png")
        return image.getvalue()


def make_panels(
    count: int = 1, size: tuple[float, float] = (6.4, 4.0), columns: int = 4, **options: Any
) -> tuple[Figure, list[Axes]]:
    """A figure of `count` panels, each of `size` inches. The options go to `subplots`."""
    if count < 1:
        raise ValueError("there is nothing to plot")
    rows, columns = -(-count // columns), min(count, columns)
    figure = Figure(figsize=(size[0] * columns, size[1] * rows), layout="constrained")
    grid = list(figure.subplots(rows, columns, squeeze=False, **options).flat)
    for axes in grid[count:]:
        axes.remove()
    for axes in grid[:count]:
        axes.set_prop_cycle(color=COLORS)
    return figure, grid[:count]


def escape_mathtext(value: object) -> str:
    """A user's string, escaped so that matplotlib does not parse it as mathtext."""
    return str(value).replace("$", r"\$")


def add_legend(axes: Axes, lines: Sequence[Any], names: Sequence[object]) -> None:
    axes.legend(lines, [escape_mathtext(name) for name in names], frameon=False)


def get_state_labels(spec: Spec, names: Sequence[str]) -> list[str]:
    """Labels for the state's dimensions: the user's, or else numbers."""
    if len(names) not in (0, spec.state_dim):
        raise ValueError(f"names must label each of the {spec.state_dim} dimensions, got {names}")
    return [*map(escape_mathtext, names)] or [f"state {dim}" for dim in range(spec.state_dim)]


def get_action_labels(count: int) -> list[str]:
    return ["action"] if count == 1 else [f"action {index}" for index in range(count)]
