"""GR_π for export: a linear function plus a squared-exponential GP on inducing points.

The inducing points and the kernel's metric are optimized by variable projection: for each of
their values the weights are the GP's posterior mean, which is a least-squares solution.
"""

from typing import NamedTuple

import numpy as np
import scipy.linalg
import scipy.optimize

NOISE_RATIO = 1e-3  # the noise variance over the kernel's
MIN_WHITENED_VARIANCE = 0.02  # of a direction of the standardized inputs; less is not amplified
METRIC_PRIOR_WEIGHT = 1e-5  # on the squared distance from the initial metric and inducing points
REWEIGHTING_ROUNDS = 3
HUBER_THRESHOLD = 0.02  # in units of the targets; at a switch of the policy errors are unavoidable
SATURATED_WEIGHT = 0.02  # of a target at a bound that the prediction exceeds


class PolicyGP(NamedTuple):
    """f(x) = bias + linear·c + weights·exp(−½ |metric·c − centers|²), with c = x − mean."""

    mean: np.ndarray  # (d,)
    metric: np.ndarray  # (r, d)
    centers: np.ndarray  # (m, r)
    bias: np.ndarray  # (k,)
    linear: np.ndarray  # (k, d)
    weights: np.ndarray  # (k, m)

    def predict(self, x: np.ndarray) -> np.ndarray:
        """The mean (n, k) at inputs (n, d)."""
        centered = x - self.mean
        kernel = _compute_kernel(centered @ self.metric.T, self.centers)
        return self.bias + centered @ self.linear.T + kernel @ self.weights.T


def fit_policy_gp(
    x: np.ndarray,
    targets: np.ndarray,
    is_used: np.ndarray,
    center_count: int,
    iteration_count: int,
    saturation: np.ndarray | None = None,
) -> PolicyGP:
    """Robust regression of targets (n, k) of order 1 on inputs (n, d).

    Args:
        x: The inputs, in any units.
        targets: The values to fit.
        is_used: The inputs (d,) that the function may depend on.
        center_count: The number of inducing points.
        iteration_count: L-BFGS iterations in each round of reweighting.
        saturation: 1 or −1 (n, k) where a target is at its upper or lower bound. The caller clips
            predictions, so one beyond that bound has no error.
    """
    mean, whitening = _compute_whitening(x, is_used)
    z = (x - mean) @ whitening.T
    rank, linear_features = z.shape[1], np.column_stack([np.ones(len(z)), z])
    metric = np.eye(rank) / np.sqrt(max(rank, 1))
    centers = _select_centers(z @ metric, center_count)
    initial = parameters = np.vstack([metric, centers]).ravel()
    saturation = np.zeros_like(targets) if saturation is None else saturation
    shifted, row_weights = targets, np.ones((len(z), 1))

    def solve(parameters: np.ndarray) -> tuple[np.ndarray, ...]:
        metric, centers = np.split(parameters.reshape(rank + center_count, rank), [rank])
        features = np.hstack([linear_features, _compute_kernel(z @ metric.T, centers)])
        gram = _compute_kernel(centers, centers)
        prior = NOISE_RATIO * scipy.linalg.block_diag(np.zeros((rank + 1,) * 2), gram)
        scaled = features * np.sqrt(row_weights)
        hessian = scaled.T @ scaled + prior + 1e-3 * NOISE_RATIO * np.eye(len(prior))
        factor = scipy.linalg.cho_factor(hessian)
        weights = scipy.linalg.cho_solve(factor, features.T @ (row_weights * shifted))
        return metric, centers, features, gram, weights

    def compute_loss(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        metric, centers, features, gram, weights = solve(parameters)
        errors, gp_weights = features @ weights - shifted, weights[rank + 1 :]
        # The weights are optimal, so only the kernels' own derivatives contribute.
        data_term = (row_weights * errors) @ gp_weights.T * features[:, rank + 1 :]
        prior_term = NOISE_RATIO * (gp_weights @ gp_weights.T) * gram
        points = z @ metric.T
        by_points = data_term @ centers - data_term.sum(1)[:, None] * points
        by_centers = data_term.T @ points + prior_term @ centers
        by_centers -= (data_term.sum(0) + prior_term.sum(0))[:, None] * centers
        loss = (row_weights * errors**2).sum() + prior_term.sum() + 1e-12
        gradient = 2 * np.vstack([by_points.T @ z, by_centers]).ravel() / loss
        offset = parameters - initial
        penalty = METRIC_PRIOR_WEIGHT * offset
        return np.log(loss) + penalty @ offset, gradient + 2 * penalty

    for index in range(REWEIGHTING_ROUNDS + 1):
        if index and rank:
            options = {"maxiter": iteration_count, "maxfun": 2 * iteration_count}
            parameters = scipy.optimize.minimize(
                compute_loss, parameters, jac=True, method="L-BFGS-B", options=options
            ).x
        for _ in range(4):
            metric, centers, features, _, weights = solve(parameters)
            predictions = features @ weights
            is_clipped = (predictions - targets) * saturation > 0
            shifted = np.where(is_clipped, predictions, targets)
            errors = np.abs(predictions - shifted).max(1, keepdims=True)
            row_weights = HUBER_THRESHOLD / np.maximum(errors, HUBER_THRESHOLD)
            row_weights[is_clipped.all(1)] = SATURATED_WEIGHT
    bias, linear, gp_weights = np.split(weights, [1, rank + 1])
    return PolicyGP(mean, metric @ whitening, centers, bias[0], linear.T @ whitening, gp_weights.T)


def _compute_kernel(points: np.ndarray, centers: np.ndarray) -> np.ndarray:
    squares = (points**2).sum(1)[:, None] + (centers**2).sum(1)
    return np.exp(np.maximum(points @ centers.T - 0.5 * squares, -40.0))  # avoids subnormals


def _compute_whitening(x: np.ndarray, is_used: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean (d,) and a matrix (r, d) that decorrelates the r used inputs that vary."""
    mean, std = x.mean(0), x.std(0)
    is_used = is_used & (std > 1e-12 * np.abs(mean))
    standardization = np.eye(len(mean))[is_used] / std[is_used, None]
    standardized = (x - mean) @ standardization.T
    variances, axes = np.linalg.eigh(standardized.T @ standardized / len(x))
    return mean, (axes / np.sqrt(variances + MIN_WHITENED_VARIANCE)).T @ standardization


def _select_centers(points: np.ndarray, count: int) -> np.ndarray:
    """Sample points with probability proportional to their distance from those already chosen."""
    rng, distances = np.random.default_rng(0), np.full(len(points), 1e6)
    centers = np.empty((count, points.shape[1]))
    for center in centers:
        center[:] = points[rng.choice(len(points), p=distances / distances.sum())]
        distances = np.minimum(distances, np.linalg.norm(points - center, axis=1) + 1e-12)
    return centers
