"""Choosing the history, the order and the nonlinearity by cross-validated free runs."""

import enum
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jaxmarl_gp.models.identification.arx import fit_arx
from jaxmarl_gp.models.identification.ensemble import fit_variance_factors, run_ensemble, run_member
from jaxmarl_gp.models.identification.gp_term import add_gp_term
from jaxmarl_gp.models.identification.refinement import fit_noise, minimize_simulation_error
from jaxmarl_gp.models.identification.series import Series
from jaxmarl_gp.models.identification.state_space import StateSpace

FOLD_COUNT = 4
BLOCKS_PER_FOLD = 4  # interleaved, so that each fold is fitted to most operating regions
MAX_SELECTED = 3
MAX_MEMBERS = MAX_SELECTED * (FOLD_COUNT + 1)
LAG_COUNTS = (1, 2, 3, 5, 10, 20)
MAX_REFINED_LAGS = 5
MAX_ORDER = 40
MAX_WEIGHTS = 400  # in a refined model; an iteration's time is quadratic in them
MIN_CENTERS = 12
GP_AMPLITUDES = (0.1, 0.25, 0.6, 1.5)  # each starts from the optimum of the one before
VALIDATION_STEPS = 32768
MAX_VALIDATION_ROWS = 16384  # or four windows, if that is more
MIN_ERROR, MAX_ERROR = 1e-5, 10.0  # standardized; errors beyond them count as equal
DIVERGED_ERROR = 3.0
# Ratios of held-out errors.
HISTORY_MARGIN = 1.03  # by which a longer history must win
SELECTION_MARGIN = 1.1  # within which candidates join the ensemble
PRUNING_MARGIN = 1.25  # beyond which a larger GP amplitude ends the sequence


class Structure(enum.IntEnum):
    ARX = 0
    OUTPUT_ERROR = 1  # linear, refined on simulation error
    GP = 2


# The factor on the held-out error, so that a more flexible structure must win clearly.
PENALTIES = {Structure.ARX: 1.0, Structure.OUTPUT_ERROR: 1.05, Structure.GP: 1.15}


class Candidate(NamedTuple):
    lag_count: int
    stage: int  # the index in `fit_stages`
    fold_models: tuple[StateSpace, ...]
    error: float  # the geometric mean over outputs of the held-out free-run RMSE

    @property
    def structure(self) -> Structure:
        return Structure(min(self.stage, Structure.GP))

    @property
    def score(self) -> float:
        return self.error * PENALTIES[self.structure]


class Selection(NamedTuple):
    best: Candidate
    members: list[StateSpace]  # the first is `best` fitted to all rows
    variance_factors: np.ndarray  # (knots, p)
    is_input_used: np.ndarray  # (m,)


def get_max_lags(output_dim: int, max_history: int) -> int:
    return min(max_history + 1, max(2, MAX_ORDER // output_dim))


def fit_stages(series: Series, lag_count: int) -> Iterator[StateSpace]:
    """The ARX model, its output-error refinement, then that plus a GP of each amplitude."""
    model, states = fit_arx(series, lag_count)
    yield model
    one_step_variance = np.diag(model.process_covariance)[: model.output_dim]
    if lag_count > MAX_REFINED_LAGS or model.weights.size > MAX_WEIGHTS:
        return
    model, states = minimize_simulation_error(model, states, series)
    yield fit_noise(model, states, series, one_step_variance)
    if (max_centers := (MAX_WEIGHTS - model.weights.size) // model.order) < MIN_CENTERS:
        return
    rows = series.get_rows()
    model = add_gp_term(model, states[rows], series.inputs[rows], max_centers)
    for amplitude in GP_AMPLITUDES:
        model, states = minimize_simulation_error(model, states, series, amplitude)
        yield fit_noise(model, states, series, one_step_variance)


class CrossValidation:
    """Free runs over whole episodes, each scored on outputs that its model was not fitted to."""

    def __init__(self, series: Series, max_history: int) -> None:
        self.series, (row_count, p) = series, series.outputs.shape
        self.folds = np.arange(row_count) * FOLD_COUNT * BLOCKS_PER_FOLD // row_count % FOLD_COUNT
        self.step_count = VALIDATION_STEPS
        self.fold_series = [series._replace(is_target=self.folds != k) for k in range(FOLD_COUNT)]
        max_lags, width = get_max_lags(p, max_history), p + series.inputs.shape[1]
        # A history must leave most transitions usable, and three of them for each coefficient.
        self.lag_counts = [
            lags
            for lags in sorted({min(lags, max_lags) for lags in (*LAG_COUNTS, max_lags)})
            if lags == 1
            or len(series.get_rows(lags)) >= max(3 * lags * width, len(series.get_rows()) / 2)
        ]
        self.short_step_count = 2 * self.lag_counts[-1] + 8

    def evaluate_stages(self, lag_count: int) -> Iterator[Candidate]:
        """`fit_stages` on every fold, lazily."""
        warm_up = self.lag_counts[-1]
        rows, outputs, inputs, held_out = self._get_windows(self.step_count, warm_up)
        stages = zip(*(fit_stages(part, lag_count) for part in self.fold_series), strict=False)
        for stage, models in enumerate(stages):
            runs = [run_member(model, outputs, inputs) for model in models]
            errors = np.choose(self.folds[rows][..., None], runs) - self.series.outputs[rows]
            squares = np.fmin(errors[held_out.any(0)] ** 2, MAX_ERROR**2).mean(0)
            error = np.exp(0.5 * np.log(np.maximum(squares, MIN_ERROR**2)).mean())
            yield Candidate(lag_count, stage, models, error)

    def calibrate(self, candidates: list[Candidate]) -> np.ndarray:
        """The variance factors (knots, p) of the ensemble of `candidates`."""
        horizons, scores, warm_up = [], [], self.lag_counts[-1]
        for length in (self.short_step_count, 4 * warm_up + 64, VALIDATION_STEPS):
            rows, outputs, inputs, held_out = self._get_windows(length, warm_up)
            for fold, mask in enumerate(held_out):
                members = [candidate.fold_models[fold] for candidate in candidates]
                mean, covariance, _ = run_ensemble(members, outputs, inputs)
                variance = covariance.diagonal(axis1=-2, axis2=-1)
                scores.append(((mean - self.series.outputs[rows]) ** 2 / variance)[mask])
                horizons.append(1 + np.nonzero(mask)[0])
        return fit_variance_factors(np.concatenate(horizons), np.concatenate(scores))

    def _get_windows(self, length: int, warm_up: int) -> tuple[np.ndarray, ...]:
        """The rows to predict, the outputs before them, all inputs, and each fold's mask."""
        max_rows = max(MAX_VALIDATION_ROWS, 4 * min(length, self.series.lengths.max()))
        windows = self.series.split_spans(length, max_rows, warm_up + 1)
        rows, in_span = windows.get_windows()
        held_out = in_span & (self.folds[rows] == np.arange(FOLD_COUNT)[:, None, None])
        outputs, inputs = self.series.outputs[rows[:warm_up]], self.series.inputs[rows]
        return rows[warm_up:], outputs, inputs, held_out[:, warm_up:]


def select_models(
    series: Series, optional_inputs: range, max_history: int, nonlinear: bool
) -> Selection:
    """The ensemble of the best candidates, each fitted to every fold and to all rows.

    Args:
        series: The data.
        optional_inputs: Inputs to ignore unless they reduce the held-out error.
        max_history: The maximum number of past steps, which is one less than that of lags.
        nonlinear: Whether candidates may have a GP term.
    """
    is_used = _select_inputs(series, optional_inputs, max_history)
    series = series._replace(inputs=series.inputs * is_used)
    validation = CrossValidation(series, max_history)
    selected = _select_candidates(_search_candidates(validation, nonlinear))
    stage_count = 1 + max(candidate.stage for candidate in selected)
    refitted = list(itertools.islice(fit_stages(series, selected[0].lag_count), stage_count))
    # With all rows the order can be higher, and then the weights can be too many for a stage.
    members = [m for c in selected for m in (*refitted[c.stage : c.stage + 1], *c.fold_models)]
    if selected[0].structure == Structure.ARX:
        # Least squares has no local optima to average over, and its fit to all rows is the best.
        selected, members = selected[:1], members[:1]
    return Selection(selected[0], members, validation.calibrate(selected), is_used)


def _select_inputs(series: Series, optional_inputs: range, max_history: int) -> np.ndarray:
    """Drop each optional input, such as a set-point, without which ARX models do about as well."""

    def compute_error(is_used: np.ndarray) -> float:
        validation = CrossValidation(series._replace(inputs=series.inputs * is_used), max_history)
        return min(next(validation.evaluate_stages(lags)).error for lags in validation.lag_counts)

    is_used = np.ones(series.inputs.shape[1], bool)
    for index in optional_inputs:
        reduced = is_used & (np.arange(len(is_used)) != index)
        if compute_error(reduced) <= SELECTION_MARGIN * compute_error(is_used):
            is_used = reduced
    return is_used


def _search_candidates(validation: CrossValidation, nonlinear: bool) -> list[Candidate]:
    sequences = {lags: validation.evaluate_stages(lags) for lags in validation.lag_counts}
    candidates = [next(sequence) for sequence in sequences.values()]
    if (lowest := min(candidate.error for candidate in candidates)) < 2 * MIN_ERROR:
        return candidates
    if lowest > DIVERGED_ERROR and validation.step_count > validation.short_step_count:
        # Every long free run of an unstable system diverges, so only short ones rank its models.
        validation.step_count = validation.short_step_count
        return _search_candidates(validation, nonlinear)
    candidates += [c for sequence in sequences.values() for c in itertools.islice(sequence, 1)]
    # A linear model uses lags to approximate nonlinearities, so short histories are always tried.
    refined = [c for c in candidates if c.lag_count <= MAX_REFINED_LAGS]
    lag_counts = {1, 2, max(3, _find_shortest_history(refined, SELECTION_MARGIN))}
    for lags in sorted(lag_counts & sequences.keys()) if nonlinear else ():
        for candidate in sequences[lags]:
            lowest = min(c.error for c in candidates if c.lag_count == lags)
            candidates.append(candidate)
            if candidate.error > PRUNING_MARGIN * lowest:
                break
    return candidates


def _find_shortest_history(candidates: list[Candidate], margin: float) -> int:
    lowest = min(candidate.score for candidate in candidates)
    return min(c.lag_count for c in candidates if c.score <= margin * lowest)


def _select_candidates(candidates: list[Candidate]) -> list[Candidate]:
    history = _find_shortest_history(candidates, HISTORY_MARGIN)
    ranked = sorted((c for c in candidates if c.lag_count == history), key=lambda c: c.score)
    return [c for c in ranked[:MAX_SELECTED] if c.score <= SELECTION_MARGIN * ranked[0].score]
