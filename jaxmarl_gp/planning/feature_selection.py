"""Which state dimensions matter: those the objective depends on, and those they depend on."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxmarl_gp.model_protocols import Experience, FittedModel
from jaxmarl_gp.objective import Objective

# Smaller permutation importances count as sampling error. Noise makes that of dynamics larger.
MIN_REWARD_IMPORTANCE, MIN_DYNAMICS_IMPORTANCE = 0.015, 0.12
HYSTERESIS = 2.0
SPURIOUS_IMPORTANCE_ROWS = 15  # a reward learned from n rows shows importances up to (15 / n)²


def compute_relevance(
    model: FittedModel,
    objective: Objective,
    data: Experience,
    strictness: float,
    is_settled: Array | bool = False,
) -> tuple[Array, Array]:
    """A score (z,) in [0, 1] for each dimension, whatever its units; 0 if it is irrelevant.

    Args:
        model: The fitted model.
        objective: Defines the reward.
        data: A sample of the transitions, valid rows first.
        strictness: A factor on the thresholds.
        is_settled: Whether few dimensions have sufficed so far. Noise must then not add one.

    Returns:
        The scores, and which dimensions (z,) lie on a feedback loop through another dimension.
    """
    (count, z), valid = data.state.shape, data.valid
    permuted = (jnp.arange(count) + valid.sum() // 2) % valid.sum()

    def compute_importance(function: Callable[[Array, Array, Array], Array]) -> Array:
        """The relative change (z, e) of outputs (e,) when a dimension comes from another row."""

        def evaluate(dims: Array) -> Array:
            state, next_state = (
                jnp.where(dims, s[permuted], s) for s in (data.state, data.next_state)
            )
            return jax.vmap(function, out_axes=1)(state, data.action, next_state)

        outputs = lax.map(evaluate, jnp.eye(z + 1, z, k=-1, dtype=bool))
        change = jnp.mean((outputs[1:] - outputs[0]) ** 2, axis=2, where=valid) / 2
        # Rounding must not pass for variation.
        variance = outputs[0].var(1, where=valid) + 1e-16 * jnp.mean(
            outputs[0] ** 2, 1, where=valid
        )
        variance = variance.at[1].add(1e-8)  # nor must the tails of a probability
        return jnp.sqrt(jnp.nan_to_num(change / variance, posinf=0.0))

    def predict(state: Array, action: Array, next_state: Array) -> Array:
        reward = objective.compute_reward(model, state, action, next_state)
        delta = model.predict_mean(state, action) - state
        return jnp.hstack([reward, model.predict_termination(next_state)[0], delta])

    importance = compute_importance(predict)
    limited = np.isfinite(model.spec.state_limits).any(0)
    direct = importance[:, :2].max(1) + jnp.pad(limited, (0, z - model.spec.state_dim))
    direct = jnp.where(direct.max() > MIN_REWARD_IMPORTANCE, direct / direct.max(), 0.0)
    spurious = (SPURIOUS_IMPORTANCE_ROWS / valid.sum()) ** 2 * (objective.reward is None)
    threshold = jnp.clip(spurious, strictness**2 * MIN_REWARD_IMPORTANCE, 0.9)
    score = jnp.where(direct > threshold, direct, 0.0)
    links = importance[:, 2:]
    factor = jnp.maximum(strictness, jnp.where(is_settled, HYSTERESIS, 1.0))
    links = jnp.where(links > factor * MIN_DYNAMICS_IMPORTANCE, jnp.minimum(links, 1.0), 0.0)
    score = lax.fori_loop(0, z, lambda _, s: jnp.maximum(s, (0.9 * links**0.5 * s).max(1)), score)
    reaches = (links > 0) & ~jnp.eye(z, dtype=bool)
    reaches = lax.fori_loop(0, z.bit_length(), lambda _, r: r | (r[:, :, None] & r).any(1), reaches)
    return score, jnp.diag(reaches)
