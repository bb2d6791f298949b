"""Predictions, lengthscales and calibration of GPs and of dynamics models."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from numpy.typing import ArrayLike
from scipy import stats

from jaxmarl_gp.action_encoding import get_action_feature_count
from jaxmarl_gp.app.plots.figure import (
    COLORS,
    Figure,
    add_legend,
    escape_mathtext,
    get_action_labels,
    get_state_labels,
    make_panels,
)
from jaxmarl_gp.app.statistics import Z95
from jaxmarl_gp.gp import Posterior, SquaredExponential
from jaxmarl_gp.gp.precision import with_float64
from jaxmarl_gp.models.gp_model import GPModel
from jaxmarl_gp.models.user_model import Model
from jaxmarl_gp.types import Transitions, wrap_angle


def gp_slice(gp: Posterior, dim: int = 0, at: ArrayLike | None = None) -> Figure:
    """A GP's mean and 95% band along one input, with ticks at its data.

    The other inputs are at `at` (d,), or else at their medians.
    """
    inputs = np.asarray(gp.inputs)[np.asarray(gp.mask)]
    if not 0 <= dim < inputs.shape[1]:
        raise ValueError(f"dim must be one of the {inputs.shape[1]} inputs, got {dim}")
    values, margin = inputs[:, dim], 0.25 * np.ptp(inputs[:, dim]) or 1.0
    x = np.tile(np.median(inputs, axis=0) if at is None else np.asarray(at, float), (200, 1))
    x[:, dim] = np.linspace(values.min() - margin, values.max() + margin, len(x))
    figure, (axes,) = make_panels()
    _plot_band(axes, x[:, dim], *gp.predict(x))
    axes.plot(values, 0 * values + 0.02, "|", color="black", transform=axes.get_xaxis_transform())
    axes.set(xlabel=f"input {dim}", ylabel="latent function")
    return figure


def model_slices(
    models: Mapping[str, Model],
    obs: ArrayLike,
    action: ArrayLike,
    output: int,
    truth: ArrayLike | None = None,
    names: Sequence[str] = (),
    *,
    agent: int | None = None,
) -> Figure:
    """Each named model's mean and 95% band for one dimension of the next observation.

    Args:
        models: From `run.model(seed)`.
        obs: (n, state_dim) or (state_dim,). With the action it traces a line through the inputs,
            and the first input that varies is the horizontal axis.
        action: (n, action_dim) or (action_dim,).
        output: The dimension that is drawn.
        truth: The true next observations (n, state_dim), if they are known.
        names: Labels of the state's dimensions.
        agent: For a model of a team's member, its index, if actions are joint.
    """
    if models:
        action = _select_action(next(iter(models.values())), action, agent)
    line = [*np.atleast_2d(obs).T, *np.atleast_2d(action).T]
    x_index = next((i for i, values in enumerate(line) if np.ptp(values)), None)
    if x_index is None:
        raise ValueError("a slice needs rows of obs or action that differ")
    figure, panels = make_panels(len(models), (3.4, 3.2), sharey=True)
    for axes, (title, model) in zip(panels, models.items(), strict=True):
        labels = [*get_state_labels(model.spec, names), *get_action_labels(model.spec.action_dim)]
        _plot_band(
            axes, line[x_index], *(moment[:, output] for moment in model.predict(obs, action))
        )
        if truth is not None:
            add_legend(
                axes, axes.plot(line[x_index], np.asarray(truth)[:, output], "k--"), ["truth"]
            )
        axes.set(xlabel=labels[x_index], title=escape_mathtext(title))
    panels[0].set_ylabel(f"next {labels[output]}")
    return figure


def length_scales(model: Model, names: Sequence[str] = ()) -> Figure:
    """How much each input counts in each dynamics GP: the darker, the more.

    The first panel has the kernel's lengthscales, and the second the weights of the linear part.
    """
    fitted: Any = jax.device_get(getattr(model, "fitted", None))
    gps = fitted.posteriors.dynamics.gps if isinstance(fitted, GPModel) else None
    if gps is None or not isinstance(gps.kernel, SquaredExponential):
        raise ValueError("length_scales requires a GP model with the default kernel")
    output_count, _, input_count = gps.inducing.shape
    std = gps.inducing.std(1, where=gps.inducing_root.any(2)[..., None])
    lengthscales = gps.kernel.lengthscales.reshape(output_count, -1, input_count).min(1)
    effects = np.abs(gps.weights[:, :input_count]) * std
    variance = gps.kernel.variance.reshape(output_count, -1).sum(1) + gps.noise_variance
    effects /= np.sqrt(variance + (effects**2).sum(1))[:, None]
    tables: dict[str, tuple[np.ndarray, dict[str, Any]]] = {
        "length scale (standard deviations)": (
            lengthscales / np.maximum(std, 1e-30),
            {"norm": LogNorm(1, 300), "cmap": "Blues_r"},
        ),
        "linear effect (fraction of the total)": (
            effects,
            {"norm": LogNorm(0.01, 1, clip=True), "cmap": "Blues"},
        ),
    }
    outputs = get_state_labels(model.spec, names)
    inputs = _get_input_labels(fitted, outputs)
    size = 3 + 0.4 * len(inputs), 1.7 + 0.3 * len(outputs)
    figure, panels = make_panels(2, size)
    for axes, (title, (table, style)) in zip(panels, tables.items(), strict=True):
        figure.colorbar(axes.imshow(table[:, list(inputs)], aspect="auto", **style))
        axes.set_xticks(range(len(inputs)), inputs.values(), rotation=45, ha="right")
        axes.set_yticks(range(len(outputs)), outputs)
        axes.set(xlabel="input", ylabel="change of", title=title)
    return figure


def _get_input_labels(fitted: GPModel, state_labels: list[str]) -> dict[int, str]:
    """The labels of the dynamics' inputs in use, by index, with each sine after its cosine."""
    layout, (periodic, _, source_index) = fitted.layout, fitted.feature_map
    labels = [
        ("cos " if index == dim else "sin ") * int(periodic[dim]) + state_labels[dim]
        for index, dim in enumerate(source_index)
    ]
    actions = get_action_labels(get_action_feature_count(fitted.spec))
    lagged = [f"Δ{state_labels[dim]}" for dim in layout.controlled] + actions
    labels += [f"{name}, lag {k + 1}" for k in range(layout.max_history) for name in lagged]
    labels += actions + [f"companion {index}" for index in layout.companion_index]
    order = [*source_index.argsort(stable=True), *range(len(source_index), len(labels))]
    return {i: labels[i] for i in order if layout.input_lags[i] <= fitted.history_length}


def calibration(
    models: Mapping[str, Model], held_out: Transitions, *, agent: int | None = None
) -> Figure:
    """The fraction of held-out successors inside each named model's intervals, against their level.

    A model below the diagonal is overconfident. For a model of a team's member, `agent` selects its
    columns of the joint action.
    """
    levels, lines = np.linspace(0, 1, 101), []
    figure, (axes,) = make_panels(size=(4.4, 4.2))
    axes.plot(levels, levels, "k--", lw=1)
    for model in models.values():
        action = _select_action(model, held_out.action, agent)
        if getattr(model, "history_length", 0):
            mean, variance = model.predict_transitions(dataclasses.replace(held_out, action=action))
        else:
            mean, variance = model.predict(held_out.obs, action)
        stochastic = held_out.valid[:, None] & (variance > 0)
        errors = compute_errors(model, mean, held_out.next_obs)[stochastic]
        scores = np.abs(errors) / np.sqrt(variance[stochastic])
        inside = scores.reshape(-1, 1) <= stats.norm.ppf(0.5 + levels / 2)
        lines += axes.plot(levels, inside.mean(0))
    axes.set(xlabel="level of the interval", ylabel="fraction inside it")
    add_legend(axes, lines, list(models))
    return figure


def rollout(
    model: Model,
    obs: ArrayLike,
    actions: ArrayLike,
    sampled: ArrayLike = (),
    dims: Sequence[int] | None = None,
    names: Sequence[str] = (),
    *,
    agent: int | None = None,
) -> Figure:
    """Moment matching under a sequence of actions, as a 95% band, over sampled trajectories.

    Args:
        model: From `run.model(seed)`.
        obs: The first observation (state_dim,).
        actions: (steps, action_dim).
        sampled: The observations that followed (count, steps, state_dim).
        dims: Which dimensions to draw; by default all.
        names: Labels of the state's dimensions.
        agent: For a model of a team's member, its index, if actions are joint.
    """
    mean, covariance = model.rollout(obs, _select_action(model, actions, agent))
    angles = list(model.spec.angles)
    mean, steps = np.array(mean), np.arange(1, len(mean) + 1)
    mean[:, angles] = np.unwrap(mean[:, angles], axis=0)
    trajectories = mean - compute_errors(model, mean, np.reshape(sampled, (-1, *mean.shape)))
    dims = range(model.spec.state_dim) if dims is None else dims
    figure, panels = make_panels(len(dims), (3.4, 3.0))
    for axes, dim in zip(panels, dims, strict=True):
        axes.plot(steps, trajectories[..., dim].T, color=COLORS[1], lw=0.5, alpha=0.4)
        _plot_band(axes, steps, mean[:, dim], covariance[:, dim, dim])
        axes.set(xlabel="step", ylabel=get_state_labels(model.spec, names)[dim])
    return figure


@with_float64
def compute_errors(model: Model, predicted: Any, actual: Any) -> np.ndarray:
    """predicted − actual observations (..., state_dim), with angles wrapped."""
    is_angle = np.isin(np.arange(model.spec.state_dim), model.spec.angles)
    return np.where(is_angle, wrap_angle(predicted - actual), predicted - actual)


def _plot_band(axes: Axes, x: Any, mean: Any, variance: Any) -> None:
    margin = Z95 * np.sqrt(variance)
    axes.plot(x, mean, color=COLORS[0])
    axes.fill_between(x, mean - margin, mean + margin, color=COLORS[0], alpha=0.2, lw=0)


def _select_action(model: Model, action: ArrayLike, agent: int | None) -> Any:
    """The columns of a team's joint action (..., joint_dim) that one member's model takes."""
    spec, action = model.spec, np.asarray(action, float)
    if not spec.companion_dim or action.shape[-1:] != (spec.action_dim + spec.companion_dim,):
        return action
    if agent is None:
        if action.ndim == 1 and spec.action_dim == 1:  # a sequence of scalar actions
            return action
        raise ValueError(
            f"the model takes {spec.action_dim} action dimensions, got the joint action of shape "
            f"{action.shape}: pass agent=, as for run.model"
        )
    if agent not in range(spec.agent_count):
        raise ValueError(f"agent must be from 0 to {spec.agent_count - 1}, got {agent}")
    start = sum(spec.companion_seats[:agent])
    return action[..., start : start + spec.action_dim]
