"""The check before deployment: the predicted closed loop, and whether the data supports it."""

import dataclasses
from collections.abc import Iterator, Sequence

import matplotlib.figure
import numpy as np

from jaxmarl_gp.io.atomic_write import escape_controls
from jaxmarl_gp.models.identification.preprocessing import get_output_columns, join_transitions
from jaxmarl_gp.models.identification.series import select_evenly
from jaxmarl_gp.training.closed_loop import (
    EPISODE_COUNT,
    ClosedLoop,
    Episodes,
    Scenarios,
    make_batch_controller,
)
from jaxmarl_gp.training.free_run import make_stacked_panels
from jaxmarl_gp.training.run import Run

MAX_WINDOWS = 2  # of the data; each is simulated on EPISODE_COUNT // MAX_WINDOWS sampled models
MIN_EXCITATION = 0.01  # the action's deviation from a feedback law, in half action ranges
MIN_EFFECT = 2.0  # of an action's whole range, in epistemic standard deviations
MAX_UNCERTAINTY = 0.5  # the epistemic standard deviation, over the typical logged change
MAX_UNCERTAIN_FRACTION = 0.25  # of the closed loop's steps
MAX_VIOLATION_FRACTION = 0.1  # of the closed loop's episodes


@dataclasses.dataclass(frozen=True)
class DeploymentCheck:
    """A policy's closed loop on sampled models, from logged starts and with logged set-points.

    Attributes:
        reasons: Why the data does not support the policy; empty if it does.
        metrics: `predicted_cost` and its 5% and 95% quantiles `predicted_cost_low` and
            `predicted_cost_high`, and `logged_cost`, each minus the mean return of a window;
            `uncertain_fraction` of the steps; `violation_fraction` of the episodes.
        labels: The names of the observation's columns, then of the action's.
        logged: The first window's observations and actions (steps, columns).
        predicted: The same under the policy, on each sampled model (steps, models, columns).
    """

    reasons: tuple[str, ...]
    metrics: dict[str, float]
    labels: tuple[str, ...]
    logged: np.ndarray
    predicted: np.ndarray

    @property
    def supported(self) -> bool:
        return not self.reasons

    def format_summary(self) -> str:
        costs = (
            "Predicted cost of the policy: {predicted_cost:.4g} (90% interval "
            "{predicted_cost_low:.4g} to {predicted_cost_high:.4g}). "
            "Cost of the logged actions: {logged_cost:.4g}."
        ).format(**self.metrics)
        if self.metrics["predicted_cost_low"] > self.metrics["logged_cost"]:
            costs += " The policy is predicted to do worse."
        verdict = f"The data {'supports' if self.supported else 'does not support'} the policy."
        return "\n".join([costs, verdict, *(f"- {escape_controls(r)}" for r in self.reasons)])

    def plot(self) -> matplotlib.figure.Figure:
        """A panel for each column: the predicted response and its band, beside the logged one."""
        figure, panels = make_stacked_panels(self.labels, "step")
        bands = np.quantile(self.predicted, [0.05, 0.5, 0.95], axis=1).transpose(2, 0, 1)
        for axes, logged, (low, median, high) in zip(panels, self.logged.T, bands, strict=True):
            axes.plot(logged, color="black", linewidth=1, label="logged")
            axes.plot(median, color="C0", label="policy on the model, 90% band")
            axes.fill_between(range(len(median)), low, high, color="C0", alpha=0.2)
        panels[0].legend(frameon=False, ncols=2)
        return figure


def check_deployment(run: Run, seed: int = 0, names: Sequence[str] = ()) -> DeploymentCheck:
    """Simulate a seed's policy on its model, and test whether its data supports the result.

    Args:
        run: From `train`, `fit`, `load` or an `Agent`, with a `CPT` learner.
        seed: The seed's number.
        names: Those of the state columns.
    """
    loop, spec, rng = ClosedLoop(run, seed), run.spec, np.random.default_rng(0)
    windows = select_evenly(loop.scenarios.obs.shape[1], MAX_WINDOWS)
    scenarios = loop.scenarios.select(np.resize(windows, EPISODE_COUNT))
    errors = rng.standard_normal((EPISODE_COUNT, spec.state_dim))
    errors = errors[np.arange(EPISODE_COUNT) // len(windows)]
    episodes = loop.simulate(make_batch_controller(loop.policy), scenarios, rng, errors)

    # Where episodes terminate, outliving the logged one is part of the policy's return.
    weights = episodes.survival * (scenarios.is_logged | spec.terminates)
    costs = (episodes.cost * weights).sum(0).reshape(-1, len(windows)).mean(1)
    low, high = np.quantile(costs, [0.05, 0.95])
    metrics = {
        "predicted_cost": costs.mean(),
        "predicted_cost_low": low,
        "predicted_cost_high": high,
        "logged_cost": scenarios.cost.sum(0)[: len(windows)].mean(),
        "uncertain_fraction": _compute_uncertain_fraction(loop, episodes),
        "violation_fraction": loop.count_crossings(episodes) / EPISODE_COUNT,
    }
    names = names or [f"state {index}" for index in range(spec.state_dim)]
    labels = *names, *(f"action {index}" for index in range(spec.action_dim))
    logged = np.dstack([scenarios.obs[:-1], scenarios.action])[scenarios.is_logged[:, 0], 0]
    return DeploymentCheck(
        reasons=(*_check_excitation(loop, scenarios), *_check_closed_loop(metrics)),
        metrics={name: float(value) for name, value in metrics.items()},
        labels=labels,
        logged=logged,
        predicted=np.dstack([episodes.obs, episodes.action])[:, :: len(windows)],
    )


def compute_excitation(loop: ClosedLoop) -> np.ndarray:
    """The deviation (action_dim,) of the logged actions from the best linear feedback law.

    Only that part separates an action's effect from the state's. Set-points count as excitation,
    since they do not enter the dynamics.
    """
    obs, actions, spans = join_transitions(loop.data)
    lag_count = int(loop.model.history_length)
    rows = np.concatenate([np.arange(start + lag_count, stop - 1) for start, stop in spans])
    is_used = loop.is_relevant.copy()
    is_used[list(getattr(loop.objective.reward, "setpoints", ()))] = False
    past = [actions[rows - lag] for lag in range(1, lag_count + 1)]
    design = np.hstack([*(obs[rows - lag][:, is_used] for lag in range(lag_count + 1)), *past])
    design = (design - design.mean(0)) / np.maximum(design.std(0), 1e-300)
    targets = actions[rows] - actions[rows].mean(0)
    residuals = targets - design @ np.linalg.lstsq(design, targets, rcond=1e-9)[0]
    return residuals.std(0)


def _check_excitation(loop: ClosedLoop, scenarios: Scenarios) -> Iterator[str]:
    low, high = np.array(loop.spec.action_low), np.array(loop.spec.action_high)
    for index, excitation in enumerate(compute_excitation(loop)):
        if excitation <= MIN_EXCITATION * (high - low)[index] / 2 or low[index] == high[index]:
            yield (
                f"no excitation: action {index} is constant or a fixed function of the state "
                f"(residual standard deviation {excitation:.2g}). Log set-point changes or dither."
            )
        elif (effect := _compute_effect(loop, scenarios, index)) < MIN_EFFECT:
            yield (
                f"insufficient excitation: the effect of action {index} is {effect:.2g} standard "
                f"deviations of the model's uncertainty, below {MIN_EFFECT:g}. Log larger changes."
            )


def _compute_effect(loop: ClosedLoop, scenarios: Scenarios, index: int) -> float:
    """The largest difference between the responses to one action's bounds, over its uncertainty."""
    rows = np.resize(select_evenly(len(loop.data.obs), EPISODE_COUNT), EPISODE_COUNT)
    obs = np.tile(loop.data.obs[rows], (int(loop.model.history_length) + 2, 1, 1))
    scenarios = scenarios._replace(obs=obs, previous_action=loop.data.action[None, rows])

    def simulate_step_response(bounds: tuple[float, ...]) -> Episodes:
        action = loop.data.action[rows].copy()
        action[:, index] = bounds[index]
        return loop.simulate(lambda *_: action, scenarios, np.random.default_rng(0))

    low, high = map(simulate_step_response, (loop.spec.action_low, loop.spec.action_high))
    difference = np.abs(loop.subtract(high.mean_next_obs, low.mean_next_obs))
    ratios = difference / (np.hypot(low.epistemic_std, high.epistemic_std) + 1e-300)
    return float(np.median(ratios[..., get_output_columns(loop.spec)].max((0, 2))))


def _compute_uncertain_fraction(loop: ClosedLoop, episodes: Episodes) -> float:
    is_checked = loop.is_relevant & (loop.increment_std > 0)
    is_certain = (episodes.epistemic_std <= MAX_UNCERTAINTY * loop.increment_std)[..., is_checked]
    return float(np.average(~is_certain.all(-1), weights=np.nan_to_num(episodes.survival, nan=1)))


def _check_closed_loop(metrics: dict[str, float]) -> Iterator[str]:
    if not np.isfinite(metrics["predicted_cost"]):
        yield "the closed loop diverges on the model."
    if (fraction := metrics["uncertain_fraction"]) > MAX_UNCERTAIN_FRACTION:
        yield (
            f"the closed loop leaves the data: in {fraction:.0%} of its steps the model's standard "
            f"deviation exceeds {MAX_UNCERTAINTY:g} of the typical logged change."
        )
    if (fraction := metrics["violation_fraction"]) > MAX_VIOLATION_FRACTION:
        yield f"the closed loop crosses a state limit in {fraction:.0%} of the simulated episodes."
