"""The GP term of a `StateSpace` model in weight space: inducing points and the weights' prior.

Its kernel is a sum of squared exponentials: one over all regressors, and one over each alone.
"""

import numpy as np
import scipy.linalg

from jaxmarl_gp.models.identification.series import select_evenly
from jaxmarl_gp.models.identification.state_space import StateSpace, compute_regressors

MAX_CENTERS = 100
JOINT_CENTERS = 30
JOINT_LENGTHSCALE = 1.0  # per square root of the number of regressors, which are standardized
ADDITIVE_CENTERS = 7
ADDITIVE_LENGTHSCALE = 1.2  # in spacings of the inducing points
MAX_CANDIDATES = 2048
LINEAR_PRIOR_STD = 3.0
JITTER = 1e-6


def add_gp_term(
    model: StateSpace, states: np.ndarray, inputs: np.ndarray, max_centers: int
) -> StateSpace:
    """A linear `model` plus a zero GP, whose centers cover states (k, n) and inputs (k, m)."""
    z = compute_regressors(states, inputs, model.periodic)
    z, is_varying = z[select_evenly(len(z), MAX_CANDIDATES)], np.ptp(z, axis=0) > 0
    axes, max_centers = np.eye(z.shape[1])[is_varying], min(max_centers, MAX_CENTERS)
    # If centers are scarce, the last latent states, which vary least, lose their own kernels first.
    is_latent = axes[:, model.output_dim : model.order].any(1)
    axis_count = max(max_centers - JOINT_CENTERS // 2, 0) // ADDITIVE_CENTERS
    axes = axes[np.argsort(is_latent, kind="stable")[:axis_count]]
    joint_count = min(JOINT_CENTERS, max_centers - len(axes) * ADDITIVE_CENTERS)
    centers = [_select_farthest_points(z, joint_count)]
    precision = is_varying / (JOINT_LENGTHSCALE**2 * max(is_varying.sum(), 1))
    precisions = [np.tile(precision, (joint_count, 1))]
    for axis in axes:
        grid, spacing = np.linspace(min(z @ axis), max(z @ axis), ADDITIVE_CENTERS, retstep=True)
        centers.append(np.outer(grid, axis))
        lengthscale = ADDITIVE_LENGTHSCALE * max(spacing, 1e-3)
        precisions.append(np.tile(axis / lengthscale**2, (len(grid), 1)))
    weights = np.pad(model.weights, ((0, 0), (0, sum(map(len, centers)))))
    return model._replace(
        weights=weights, centers=np.concatenate(centers), precisions=np.concatenate(precisions)
    )


def compute_prior(
    model: StateSpace, increment_variance: np.ndarray, amplitude: float
) -> tuple[np.ndarray, np.ndarray]:
    """The mean and precision of the flattened weights. The linear ones keep their current mean.

    Args:
        model: The model whose weights to describe.
        increment_variance: The mean squared increment (n,) of each state.
        amplitude: The standard deviation of each kernel, relative to the increments'.
    """
    linear_count = 1 + model.centers.shape[1]
    is_same_kernel = (model.precisions[:, None] == model.precisions).all(-1)
    gram = model.compute_kernel(model.centers) * is_same_kernel
    gram += JITTER * np.eye(len(gram))
    blocks = np.eye(linear_count) / LINEAR_PRIOR_STD**2, gram / amplitude**2
    mean = np.where(np.arange(model.weights.shape[1]) < linear_count, model.weights, 0.0)
    return mean.ravel(), np.kron(np.diag(1 / increment_variance), scipy.linalg.block_diag(*blocks))


def _select_farthest_points(points: np.ndarray, count: int) -> np.ndarray:
    index = ((points - points.mean(0)) ** 2).sum(1).argmin()
    indices, distances = [], np.full(len(points), np.inf)
    for _ in range(count):
        indices.append(index)
        distances = np.minimum(distances, ((points - points[index]) ** 2).sum(1))
        index = distances.argmax()
    return points[indices]
