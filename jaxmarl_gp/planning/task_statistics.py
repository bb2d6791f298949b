"""The scales of a task, estimated from its transitions, which make planning free of units."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxmarl_gp.gp.fitting import compute_masked_mean_std
from jaxmarl_gp.gp.semiparametric import rank_rows
from jaxmarl_gp.model_protocols import Experience, FittedModel
from jaxmarl_gp.objective import Objective, TrackingReward, is_saturating
from jaxmarl_gp.planning.feature_selection import compute_relevance

SAMPLE_ROWS = 128
START_COUNT = 4
TARGET_STEP_LENGTH = 0.2  # of the state's range: the distance to cover with one held action
MAX_ACTION_REPEAT = 8
FLOOR_TOLERANCE = 0.01  # of the rewards' range; nearer to the floor, a reward guides no search
MAX_SEEN_RESULTANT = 0.3  # the length of the mean unit vector of an angle
UNSEEN_TRIALS = 3
CAUTION_CELLS = 256  # of a grid over the relevant dimensions


class TaskStatistics(NamedTuple):
    low: Array  # (z,) of the visited states
    high: Array  # (z,)
    mean: Array  # (z,)
    scale: Array  # (z,) positive
    relevance: Array  # (z,) from 0 to 1; 1 for the dimensions to explore if `is_uninformed`
    action_repeat: Array  # () int: steps for which to hold an action
    starts: Array  # (START_COUNT, z) the first states of the latest episodes
    reward_mean: Array  # ()
    reward_min: Array  # ()
    reward_span: Array  # () positive
    has_terminated: Array  # () bool
    must_survive: Array  # () bool: termination is a failure
    is_uninformed: Array  # () bool: no reward or termination has depended on the state yet
    is_saturating: Array  # () bool: most rewards are near a floor
    is_sparse: Array  # () bool: the reward has almost no gradient in most states

    @property
    def relevant_count(self) -> Array:
        return jnp.sum(self.relevance > 0)

    def compute_deviation(self, variance: Array) -> Array:
        """The size (...) of a variance (..., z), in the relevant dimensions' scales."""
        return jnp.sqrt(jnp.sum((self.relevance > 0) * variance / self.scale**2, -1) + 1e-12)

    def compute_caution_penalty(self, caution: Any, variance: Array, reward: Array) -> Array:
        """The cost (...) of steps with an epistemic variance (..., z) and a reward (...).

        A step is uncertain once its standard deviation reaches the width of a grid cell. It then
        also loses any reward above the best observed, which a model can extrapolate without bound.
        """
        cells_per_scale = CAUTION_CELLS ** (1 / jnp.maximum(self.relevant_count, 1)) / 4
        uncertainty = -jnp.expm1(
            -self.compute_deviation(variance) * jnp.maximum(cells_per_scale, 1)
        )
        excess = jnp.maximum(reward - self.reward_min - self.reward_span, 0.0)
        return uncertainty * (caution * self.reward_span + (caution > 0) * excess)


def sample_rows(data: Experience) -> Experience:
    rows = rank_rows(data.state, data.valid, SAMPLE_ROWS)
    return jax.tree.map(lambda leaf: leaf[rows], data)


def compute_task_statistics(
    model: FittedModel,
    objective: Objective,
    data: Experience,
    strictness: float | None,
    is_settled: Array | bool = False,
) -> TaskStatistics:
    """The last arguments are those of `compute_relevance`. A `strictness` of None keeps all."""
    valid = data.valid
    low = jnp.minimum(data.state, data.next_state).min(0)
    high = jnp.maximum(data.state, data.next_state).max(0)
    varies = high > low
    scale = jnp.where(
        varies, jnp.minimum(high - low, jnp.where(model.periodic, 2 * jnp.pi, jnp.inf)) / 4, 1.0
    )
    relevance, in_loop = compute_relevance(
        model, objective, sample_rows(data), strictness or 1.0, is_settled
    )
    # A learned reward may yet depend on an angle that has not been seen all round.
    resultant = jnp.abs(jnp.mean(jnp.exp(1j * data.state), 0, where=valid[:, None]))
    is_unseen = model.periodic & in_loop & (relevance == 0) & (resultant > MAX_SEEN_RESULTANT)
    may_explore = (objective.reward is None) & (
        valid.sum() < UNSEEN_TRIALS * model.spec.trial_steps
    )
    is_uninformed = ~relevance.any() | (may_explore & is_unseen.any())
    is_current = jnp.arange(len(low)) < model.spec.state_dim
    candidates = varies & is_current
    if strictness is not None:
        # Until something is known to matter, explore the feedback loops: the rest only drifts.
        candidates &= in_loop | ~in_loop.any()
    relevance = jnp.where(is_uninformed | (strictness is None), 1.0 * candidates, relevance)

    width = jnp.where(model.periodic, 2 * jnp.pi, 4 * scale)
    moves = model.subtract(data.next_state, data.state) * (relevance > 0) / width
    lengths = jnp.linalg.norm(moves, axis=1) * valid
    step_length = jnp.sum(lengths**2) / (lengths.sum() + 1e-300)  # time at rest does not count
    repeat = jnp.clip(TARGET_STEP_LENGTH / step_length, 1, MAX_ACTION_REPEAT).astype(int)

    is_start = valid & (data.step == 0)
    latest = jax.lax.top_k(
        jnp.where(is_start, jnp.arange(len(valid)), -1).astype("float32"), START_COUNT
    )[1]
    continues = valid & (~data.terminated | (data.terminated == valid).all())
    reward_mean, reward_std = compute_masked_mean_std(data.reward, continues)
    reward_min = data.reward.min(where=continues, initial=jnp.inf)
    span = data.reward.max(where=continues, initial=-jnp.inf) - reward_min
    has_terminated = data.terminated.any()
    # Termination is a goal where it is better than the average step.
    terminal = data.reward.mean(where=data.terminated) - reward_mean * model.spec.trial_steps / 3
    seeks_termination = has_terminated & (terminal > reward_mean)
    must_survive = has_terminated & ~seeks_termination
    saturates = is_saturating(data.reward, continues, FLOOR_TOLERANCE)
    saturates &= not isinstance(objective.reward, TrackingReward)
    return TaskStatistics(
        low=low,
        high=high,
        mean=compute_masked_mean_std(data.state, valid)[0],
        scale=scale,
        relevance=relevance,
        action_repeat=jnp.where(model.history_length > 0, 1, repeat),
        starts=data.state[latest[jnp.arange(START_COUNT) % is_start.sum()]],
        reward_mean=reward_mean,
        reward_min=reward_min,
        reward_span=jnp.where(
            reward_std > 0, span, jnp.where(reward_mean != 0, jnp.abs(reward_mean), 1.0)
        ),
        has_terminated=has_terminated,
        must_survive=must_survive,
        is_uninformed=is_uninformed,
        is_saturating=saturates,
        is_sparse=is_uninformed | seeks_termination | saturates,
    )
