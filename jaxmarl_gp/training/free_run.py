"""The free-run error of a model on held-out rows, beside that of an ARX model."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import matplotlib.figure
import numpy as np
import pandas as pd

from jaxmarl_gp.models.identification.arx import fit_arx
from jaxmarl_gp.models.identification.ensemble import HORIZON_KNOTS
from jaxmarl_gp.models.identification.model import IdentifiedModel
from jaxmarl_gp.models.identification.preprocessing import (
    get_angle_mask,
    get_output_columns,
    join_transitions,
    make_series,
    wrap_angles,
)
from jaxmarl_gp.models.identification.series import select_evenly
from jaxmarl_gp.types import Spec, Transitions

GIVEN_OBSERVATIONS = 10
ARX_LAG_COUNTS = (1, 2, 5, 10)
MAX_EPISODES = 20
MAX_STEPS = 25_000


@dataclasses.dataclass(frozen=True)
class FreeRunReport:
    """Free runs of the outputs, which are the state columns that are not exogenous.

    Attributes:
        table: A row per output: `free_run_rmse`, `arx_rmse`, and `free_run_covered`, the fraction
            of measurements inside the 95% band.
        measured: The predicted rows (k, p) of all held-out episodes, concatenated.
        mean: The model's free run (k, p).
        std: Its standard deviation (k, p).
        arx_mean: The free run (k, p) of the ARX model with the lowest error on these rows.
    """

    table: pd.DataFrame
    measured: np.ndarray
    mean: np.ndarray
    std: np.ndarray
    arx_mean: np.ndarray

    def plot(self) -> matplotlib.figure.Figure:
        """A panel for each output: the measurements, the free run with its band, and ARX."""
        figure, panels = make_stacked_panels(self.table.index, "held-out step")
        columns = self.measured.T, self.mean.T, 1.96 * self.std.T, self.arx_mean.T
        for axes, measured, mean, radius, arx_mean in zip(panels, *columns, strict=True):
            axes.plot(measured, color="black", linewidth=1, label="measured")
            axes.plot(mean, color="C0", label="free run, 95% band")
            axes.set_ylim(axes.get_ylim())  # an unstable ARX model must not set the scale
            axes.fill_between(range(len(mean)), mean - radius, mean + radius, color="C0", alpha=0.2)
            axes.plot(arx_mean, color="C1", linestyle="--", linewidth=1, label="ARX")
        panels[0].legend(frameon=False, ncols=3)
        return figure


def make_stacked_panels(
    labels: Sequence[str], x_label: str
) -> tuple[matplotlib.figure.Figure, list[Any]]:
    """A figure with a panel for each of `labels`, on one x axis."""
    figure = matplotlib.figure.Figure(figsize=(9, 1 + 2.2 * len(labels)), layout="constrained")
    panels = list(figure.subplots(len(labels), squeeze=False, sharex=True).flat)
    for axes, label in zip(panels, labels, strict=True):
        axes.set_ylabel(label, parse_math=False)
    panels[-1].set_xlabel(x_label)
    return figure, panels


def evaluate_free_run(
    model: Any, spec: Spec, train: Transitions, test: Transitions, names: Sequence[str] = ()
) -> FreeRunReport:
    """Run a model that was fitted to `train` over the episodes of `test`.

    Each run is given its first 10 observations, or half of a shorter episode, and all inputs.

    Args:
        model: Any model with `simulate`.
        spec: The task's specification.
        train: The rows to which the ARX models are fitted.
        test: The held-out rows.
        names: Those of the state columns.
    """
    obs, actions, spans = join_transitions(test)
    min_given = 1 + getattr(model, "history_length", 0)
    if not len(spans := spans[spans[:, 1] - spans[:, 0] > min_given]):
        raise ValueError(f"no held-out episode has more than {min_given} observations")
    episodes = [
        (obs[start:stop][:MAX_STEPS], actions[start:stop][:MAX_STEPS], given)
        for start, stop in spans[select_evenly(len(spans), MAX_EPISODES)]
        for given in [max(min_given, min(GIVEN_OBSERVATIONS, (stop - start) // 2))]
    ]
    columns, is_angle = get_output_columns(spec), get_angle_mask(spec)
    measured = np.concatenate([obs[given:, columns] for obs, _, given in episodes])

    def run_episodes(model: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The means, standard deviations and errors (k, p)."""
        runs = [_simulate_episode(model, spec, *episode) for episode in episodes]
        mean, variance = np.concatenate(runs, axis=1)[..., columns]
        return mean, np.sqrt(variance), wrap_angles(mean - measured, is_angle)

    mean, std, errors = run_episodes(model)
    max_lags = min(given for *_, given in episodes)
    baselines = [run_episodes(arx) for arx in fit_arx_models(spec, train, max_lags)]
    arx_means, _, arx_errors = np.stack(baselines, axis=1)
    arx_rmse = np.sqrt(np.mean(arx_errors**2, axis=1))
    table = pd.DataFrame(
        {
            "free_run_rmse": np.sqrt(np.mean(errors**2, axis=0)),
            "arx_rmse": arx_rmse.min(0),
            "free_run_covered": np.mean(np.abs(errors) <= 1.96 * std, axis=0),
        },
        index=[names[column] if len(names) else f"state {column}" for column in columns],
    )
    return FreeRunReport(table, measured, mean, std, np.choose(arx_rmse.argmin(0), arx_means))


def fit_arx_models(spec: Spec, data: Transitions, max_lags: int) -> list[IdentifiedModel]:
    """Least-squares models with each of `ARX_LAG_COUNTS` that `max_lags` and the data allow."""
    series, scaling = make_series(spec, data)
    p, m = series.outputs.shape[1], series.inputs.shape[1]
    fields = scaling, np.ones(m, bool), np.ones((len(HORIZON_KNOTS), p))
    return [
        IdentifiedModel(spec, lags - 1, [fit_arx(series, lags)[0]], *fields)
        for lags in ARX_LAG_COUNTS
        if lags == 1 or (lags <= max_lags and len(series.get_rows(lags)) > lags * (p + m))
    ]


def _simulate_episode(
    model: Any, spec: Spec, obs: np.ndarray, actions: np.ndarray, given: int
) -> np.ndarray:
    """The mean and variance (2, len(obs) − given, state_dim)."""
    takes_exogenous = spec.exogenous and isinstance(model, IdentifiedModel)
    options = {"exogenous": obs[:, list(spec.exogenous)]} if takes_exogenous else {}
    return np.stack(model.simulate(obs[:given], actions, **options))[:, given:]
