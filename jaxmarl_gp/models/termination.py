"""Where episodes terminate, and the reward that termination adds."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxmarl_gp.gp.fitting import compute_masked_mean_std
from jaxmarl_gp.gp.linalg import add_diagonal, compute_inverse_cholesky
from jaxmarl_gp.model_protocols import Experience

MAX_CROSS_TERM_FEATURES = 12  # beyond it the boundary has no products of different features
NEWTON_STEPS = 25
# Where mainly survival is rewarded, states far from the start may hold boundaries not yet met.
PRIOR_HAZARD = 0.02
L1_WEIGHT = 0.3  # nats per unit of a standardized coefficient


class TerminationModel(NamedTuple):
    """Sparse logistic regression with a quadratic boundary, on the features of the next state."""

    observed: Array  # () bool: whether any episode has terminated
    mean: Array  # (f,)
    std: Array  # (f,)
    quadratic_form: Array  # (f + 1, f + 1) the logit, in (1, standardized features)
    reward_weights: Array  # (f + 1,) the terminal reward, likewise
    start: Array  # (f,) the mean of the episodes' first features
    prior_hazard: Array  # () per squared standardized distance from `start`

    @classmethod
    def init(cls, feature_count: int) -> "TerminationModel":
        ones, zeros = jnp.ones(feature_count), jnp.zeros((feature_count + 1,) * 2)
        return cls(jnp.array(False), ones, ones, zeros, zeros[0], ones, zeros[0, 0])

    def predict(self, features: Array) -> tuple[Array, Array]:
        """The probability () of termination at features (f,), and the terminal reward ()."""
        x = jnp.append(1.0, (features - self.mean) / self.std)
        logit = x @ (self.quadratic_form @ x)
        hazard = self.prior_hazard * jnp.mean(((features - self.start) / self.std) ** 2)
        probability = jax.nn.sigmoid(logit) + jax.nn.sigmoid(-logit) * hazard / (1 + hazard)
        return self.observed * probability, self.reward_weights @ x


def fit_termination(
    features: Array, start_features: Array, reward_residual: Array, data: Experience
) -> TerminationModel:
    """Fit to the features (n, f) after and before each step, and unexplained rewards (n,)."""
    terminated, valid = data.terminated, data.valid
    mean = compute_masked_mean_std(features, valid)[0]
    # The largest deviation is a scale that a long stay at one state does not shrink.
    std = jnp.abs(features - mean).max(0, where=valid[:, None], initial=0.0) / 2
    std = jnp.where(std > 1e-12 * jnp.abs(mean), std, 1.0)
    x = jnp.column_stack([jnp.ones(len(valid)), (features - mean) / std])
    first, second = np.triu_indices(size := x.shape[1])
    if size > MAX_CROSS_TERM_FEATURES + 1:
        first, second = (i[(first == 0) | (first == second)] for i in (first, second))
    design = (x[:, first] * x[:, second] * valid[:, None]).T

    def take_newton_step(_: int, weights: Array) -> Array:
        probability = jax.nn.sigmoid(weights @ design)
        # Reweighting a ridge penalty by the coefficients' sizes yields the L1 penalty.
        penalty = (L1_WEIGHT / (jnp.abs(weights) + 0.01)).at[0].set(1e-3)
        gradient = design @ (probability - terminated) + penalty * weights
        hessian = (design * probability * (1 - probability)) @ design.T + jnp.diag(penalty)
        root = compute_inverse_cholesky(hessian)
        step = root @ (gradient @ root)
        return weights - step / jnp.maximum(1.0, jnp.abs(step).max() / 3)

    observed = terminated.any()
    weights = lax.fori_loop(0, NEWTON_STEPS * observed, take_newton_step, jnp.full(len(first), 0.1))

    count = jnp.maximum(terminated.sum(), 1)
    center, level = terminated @ x / count, terminated @ reward_residual / count
    centered = (x - center) * terminated[:, None]
    root = compute_inverse_cholesky(add_diagonal(centered.T @ centered, jnp.ones(())))
    slope = root @ ((reward_residual - level) @ centered @ root)
    quadratic_form = jnp.zeros((size, size)).at[first, second].set(weights)
    reward_weights = slope.at[0].set(level - slope @ center)
    start = start_features.mean(0, where=(valid & (data.step == 0))[:, None])
    reward_mean, reward_std = compute_masked_mean_std(data.reward, valid & ~terminated)
    rewards_survival = (reward_std <= 0.1 * reward_mean) & (level <= reward_mean / 2)
    prior_hazard = jnp.where(rewards_survival, PRIOR_HAZARD, 0.0)
    return TerminationModel(
        observed, mean, std, quadratic_form, reward_weights, start, prior_hazard
    )
