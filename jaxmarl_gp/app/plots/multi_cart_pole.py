"""One episode of the multi-cart-pole: Figures 4 to 6 of Chen et al. (2013), and an animation."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.animation import FuncAnimation
from matplotlib.patches import Rectangle
from scipy.interpolate import CubicHermiteSpline

from jaxmarl_gp.app.plots.figure import COLORS, Figure, escape_mathtext, make_panels
from jaxmarl_gp.envs.multi_cart_pole import MultiCartPoleTeam
from jaxmarl_gp.gp.precision import with_float64
from jaxmarl_gp.types import Transitions

DEFAULT_ENV = MultiCartPoleTeam()
CART_WIDTH, CART_HEIGHT = 0.6, 0.16  # m, as drawn


def pole_trajectories(
    episodes: Mapping[str, Transitions], env: MultiCartPoleTeam = DEFAULT_ENV
) -> Figure:
    """Figure 4: the pole's angle, upright at the top, against time as the radius."""
    figure, grid = make_panels(len(episodes), (3.2, 3.4), subplot_kw={"projection": "polar"})
    axes: Any
    for axes, (name, episode) in zip(grid, episodes.items(), strict=True):
        times, states = _interpolate_states(env, episode, 8)
        axes.plot(states[:, 0], times)
        axes.set(theta_zero_location="N", theta_direction=-1, title=escape_mathtext(name))
        axes.set_thetagrids([0, 90, 180, 270], ["up", "90°", "down", "−90°"])
        axes.set_rgrids(np.linspace(0, times[-1], 3)[1:])
        axes.yaxis.set_major_formatter("{x:g} s")
    return figure


def speeds(episode: Transitions, env: MultiCartPoleTeam = DEFAULT_ENV) -> Figure:
    """Figure 5: the speeds of the pole and of each cart."""
    times, states = _get_states(env, episode)
    figure, (pole, carts) = make_panels(2, (6.4, 2.2), columns=1, sharex=True)
    pole.plot(times, states[:, 1], color="black")
    pole.set_ylabel("pole (rad/s)")
    _plot_carts(carts, times, states[:, 3::2], "carts (m/s)")
    return figure


def forces(env: MultiCartPoleTeam, episode: Transitions) -> Figure:
    """Figure 6: the force on each cart."""
    times, applied = _get_states(env, episode)[0], with_float64(env.forces)(episode)[episode.valid]
    figure, (axes,) = make_panels()
    _plot_carts(axes, times, np.vstack([applied, applied[-1]]), "force (N)", drawstyle="steps-post")
    return figure


def cart_animation(
    episode: Transitions, frames_per_step: int = 2, env: MultiCartPoleTeam = DEFAULT_ENV
) -> FuncAnimation:
    """The episode in real time, with the view following cart 1.

    Save it with `.save("carts.gif")`, or put `.to_jshtml()` in a page.
    """
    times, states = _interpolate_states(env, episode, frames_per_step)
    positions = states[:, 2::2]
    figure, (axes,) = make_panels(size=(6.4, 3.0))
    floor = -CART_HEIGHT * positions.shape[1]
    axes.set(ylim=(min(floor, -1.0) - 0.15, 1.15), aspect="equal", yticks=[], xlabel="position (m)")
    # Lower carts soon drift out of view, so each is drawn as a long deck with marks that move.
    decks = []
    for cart in range(1, positions.shape[1]):
        top, color = -CART_HEIGHT * cart, COLORS[cart % len(COLORS)]
        axes.axhspan(top - CART_HEIGHT, top, color=color, alpha=0.35, lw=0)
        decks += axes.plot([], [], "|", color=color, ms=9, mew=2)
    body = axes.add_patch(Rectangle((0, 0), CART_WIDTH, -CART_HEIGHT, color=COLORS[0]))
    (pole,) = axes.plot([], [], "o-", color="black", lw=3, ms=5)

    def draw_frame(frame: int) -> list[Any]:
        angle, (x, *below) = states[frame, 0], positions[frame]
        tip = 2 * env.half_length * np.array([np.sin(angle), np.cos(angle)])
        pole.set_data([x, x + tip[0]], [0, tip[1]])
        body.set(x=x - CART_WIDTH / 2)
        for cart, (deck, position) in enumerate(zip(decks, below, strict=True), 1):
            marks = position + np.round(x - position) + np.arange(-4, 5)
            deck.set_data(marks, np.full(len(marks), -CART_HEIGHT * (cart + 0.5)))
        axes.set(xlim=(x - 3, x + 3), title=f"{times[frame]:.1f} s")
        return []

    draw_frame(0)
    figure.draw_without_rendering()
    figure.set_layout_engine("none")  # laid out once, so that the frames do not jitter
    return FuncAnimation(
        figure, draw_frame, len(times), interval=1000 * env.period / frames_per_step
    )


def _get_states(env: MultiCartPoleTeam, episode: Transitions) -> tuple[np.ndarray, np.ndarray]:
    """The times (n + 1,) and states (n + 1, state_dim) of an episode, its start included."""
    if episode.obs.ndim != 2 or episode.obs.shape[1] < 4:
        raise ValueError(
            "expected one episode of the multi-cart-pole, with states (steps, 2 + 2 carts): "
            f"got {episode.obs.shape}"
        )
    states = np.vstack([episode.obs[:1], episode.next_obs[episode.valid]])
    return env.period * np.arange(len(states)), states


def _interpolate_states(
    env: MultiCartPoleTeam, episode: Transitions, substeps: int
) -> tuple[np.ndarray, np.ndarray]:
    """Times and states at `substeps` points of each step, interpolated through the known speeds."""
    times, states = _get_states(env, episode)
    # The pole can pass half a revolution in one step, so its speed tells which way it went.
    expected = np.append(0, np.cumsum(env.period * (states[1:, 1] + states[:-1, 1]) / 2))
    states[:, 0] = expected + np.unwrap(states[:, 0] - expected)
    spline = CubicHermiteSpline(times, states[:, ::2], states[:, 1::2])
    fine_times = np.linspace(0, times[-1], substeps * (len(times) - 1) + 1)
    return fine_times, np.stack([spline(fine_times), spline(fine_times, 1)], axis=-1).reshape(
        len(fine_times), -1
    )


def _plot_carts(axes: Any, times: np.ndarray, values: np.ndarray, label: str, **style: str) -> None:
    axes.plot(times, values, label=[f"cart {i + 1}" for i in range(values.shape[1])], **style)
    axes.set(xlabel="time (s)", ylabel=label)
    axes.legend(frameon=False, ncols=4, loc="lower center", bbox_to_anchor=(0.5, 1))
