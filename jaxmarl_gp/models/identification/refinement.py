"""Minimizing simulation error by Levenberg-Marquardt with multiple shooting."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy.linalg

from jaxmarl_gp.models.identification.arx import MIN_VARIANCE
from jaxmarl_gp.models.identification.gp_term import compute_prior
from jaxmarl_gp.models.identification.series import Series
from jaxmarl_gp.models.identification.state_space import StateSpace

SHOOTING_STEPS = 256
MAX_RESIDUALS = 4096
MAX_ITERATIONS = 15
MAX_DAMPING = 1e12
MIN_DECREASE = 2e-3  # of the log mean squared error, at which the search has converged
MAX_AUTOCORRELATION = 0.95
PROCESS_NOISE_RATIOS = (1e-8, 1e-4, 1e-3, 1e-2, 1e-1)  # to the mean squared increment
SENSOR_NOISE_RATIO = 0.3  # to the one-step error variance of ARX, which includes process noise


class _Iterate(NamedTuple):
    model: StateSpace
    states: np.ndarray  # (t, s, n) of each window; row 0 is a free parameter
    errors: np.ndarray  # (t, s, p); 0 where there is no target
    variance: np.ndarray  # (p,) of the errors
    penalty: float  # −2 log prior


class _ShootingProblem:
    """The posterior of the weights and of each window's initial state, given simulation errors."""

    def __init__(
        self, model: StateSpace, states: np.ndarray, series: Series, amplitude: float
    ) -> None:
        windows = series.split_spans(SHOOTING_STEPS, MAX_RESIDUALS // model.output_dim)
        self.rows, self.in_span = windows.get_windows()
        self.valid = (self.in_span & series.is_target[self.rows])[..., None]
        self.count = max(self.valid.sum(), 1)
        self.outputs, self.inputs = series.outputs[self.rows], series.inputs[self.rows]
        self.initial_mean = states[self.rows[0]]
        variance = _compute_increment_variance(states, series)
        self.prior_mean, self.prior_precision = compute_prior(model, variance, amplitude)

    def evaluate(self, model: StateSpace, initial_states: np.ndarray) -> _Iterate:
        states = model.simulate(initial_states, self.inputs)
        errors = (self.outputs - states[..., : model.output_dim]) * self.valid
        offset, shift = model.weights.ravel() - self.prior_mean, initial_states - self.initial_mean
        penalty = offset @ self.prior_precision @ offset + (shift**2).sum()
        variance = (errors**2).sum((0, 1)) / self.count + MIN_VARIANCE
        return _Iterate(model, states, errors, variance, penalty)

    def count_independent_errors(self, point: _Iterate) -> np.ndarray:
        """The effective sample size (p,) of errors that follow a first-order autoregression."""
        covariance = (point.errors[1:] * point.errors[:-1]).sum((0, 1)) / self.count
        correlation = np.clip(covariance / point.variance, 0, MAX_AUTOCORRELATION)
        return self.count * (1 - correlation) / (1 + correlation)

    def make_stepper(self, point: _Iterate, counts: np.ndarray) -> Callable[[float], _Iterate]:
        """A function from the damping to the iterate after a Gauss-Newton step from `point`."""
        model, (_, batch_size, n), prior = point.model, point.states.shape, self.prior_precision
        scale = (self.valid * np.sqrt(counts / self.count / point.variance)).swapaxes(0, 1)
        jacobian = compute_sensitivities(model, point.states, self.inputs) * scale[..., None]
        jacobian = jacobian.reshape(batch_size, -1, jacobian.shape[-1])
        residuals = (point.errors.swapaxes(0, 1) * scale).reshape(batch_size, -1, 1)
        local, shared = jacobian[..., :n], jacobian[..., n:].reshape(-1, len(prior))
        hessian = shared.T @ shared + prior
        gradient = shared.T @ residuals.ravel() - prior @ (model.weights.ravel() - self.prior_mean)
        coupling, local_hessian = local.mT @ jacobian[..., n:], local.mT @ local
        local_gradient = local.mT @ residuals - (point.states[0] - self.initial_mean)[..., None]

        def take_step(damping: float) -> _Iterate:
            # The Schur complement eliminates the initial states, so the cost is linear in windows.
            inverse = np.linalg.inv(local_hessian + (1 + damping) * np.eye(n))
            gain = (inverse @ coupling).reshape(-1, len(prior))
            reduced = hessian + damping * prior - coupling.reshape(gain.shape).T @ gain
            factor = scipy.linalg.cho_factor(reduced, check_finite=False)
            right_side = gradient - gain.T @ local_gradient.ravel()
            step = scipy.linalg.cho_solve(factor, right_side, check_finite=False)
            local_step = (inverse @ local_gradient)[..., 0] - (gain @ step).reshape(-1, n)
            moved = model._replace(weights=model.weights + step.reshape(n, -1))
            return self.evaluate(moved, point.states[0] + local_step)

        return take_step


def minimize_simulation_error(
    model: StateSpace, states: np.ndarray, series: Series, amplitude: float = 1.0
) -> tuple[StateSpace, np.ndarray]:
    """The model of maximum posterior density, and `states` (rows, n) updated by its simulation.

    Args:
        model: The starting point.
        states: Estimates of the states, from which the windows start.
        series: The data.
        amplitude: That of the GP's prior, as in `compute_prior`.
    """
    problem = _ShootingProblem(model, states, series, amplitude)
    point, damping = problem.evaluate(model, problem.initial_mean), 1.0
    for _ in range(MAX_ITERATIONS):
        counts = problem.count_independent_errors(point)
        take_step, decrease = problem.make_stepper(point, counts), 0.0
        while not decrease > 0 and damping < MAX_DAMPING:
            try:
                trial = take_step(damping)
            except np.linalg.LinAlgError:  # rounding made the damped Hessian indefinite
                damping *= 100
                continue
            decrease = counts @ np.log(point.variance / trial.variance)
            decrease += point.penalty - trial.penalty
            point, damping = (trial, damping / 4) if decrease > 0 else (point, damping * 6)
        if not decrease > 0 or (decrease < MIN_DECREASE * counts.sum() and damping < 1):
            break
    states = states.copy()
    states[problem.rows[problem.in_span]] = point.states[problem.in_span]
    return point.model, states


def compute_sensitivities(model: StateSpace, states: np.ndarray, inputs: np.ndarray) -> np.ndarray:
    """The Jacobian (b, t, p, n + weights.size) of the outputs: initial state, then weights."""
    step_count, batch_size, n = states.shape
    transitions, _ = model.linearize(states, inputs)
    features = model.compute_features(states, inputs)[:, :, None]
    sensitivity = np.tile(np.eye(n, n + model.weights.size), (batch_size, 1, 1))
    result = np.empty((batch_size, step_count, model.output_dim, sensitivity.shape[-1]))
    for t in range(step_count):
        result[:, t] = sensitivity[:, : model.output_dim]
        sensitivity = transitions[t] @ sensitivity
        # This einsum is a view of the blocks in which a state meets its own row of weights.
        own_weights = np.einsum("biif->bif", sensitivity[..., n:].reshape(batch_size, n, n, -1))
        own_weights += features[t]
    return result


def fit_noise(
    model: StateSpace, states: np.ndarray, series: Series, one_step_variance: np.ndarray
) -> StateSpace:
    """`model` with the process noise under which its Kalman filter has the highest likelihood."""
    rows, in_span = series.split_spans(24, 1024).get_windows()
    shape = np.diag(_compute_increment_variance(states, series))
    model = model._replace(sensor_variance=SENSOR_NOISE_RATIO * one_step_variance + MIN_VARIANCE)

    def compute_loss(candidate: StateSpace) -> float:
        losses = candidate.filter(series.outputs[rows], series.inputs[rows])[2]
        return np.nan_to_num(losses[in_span & series.is_target[rows]].sum(), nan=np.inf)

    candidates = [model._replace(process_covariance=r * shape) for r in PROCESS_NOISE_RATIOS]
    return min(candidates, key=compute_loss)


def _compute_increment_variance(states: np.ndarray, series: Series) -> np.ndarray:
    rows = series.get_rows()
    return np.mean((states[rows + 1] - states[rows]) ** 2, axis=0) + MIN_VARIANCE
