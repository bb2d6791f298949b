"""The scores of a greedy policy."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmarl_gp.buffer import is_finite_row
from jaxmarl_gp.io.record import SCORES
from jaxmarl_gp.protocols import Learner
from jaxmarl_gp.training import rollout
from jaxmarl_gp.training.fingerprint import StaticTask
from jaxmarl_gp.training.host_rollout import HostRollout
from jaxmarl_gp.types import Spec, Transitions

MAX_BATCH_ROWS = 2**18  # episodes × steps in one call, which bounds memory
MAX_BATCH_EPISODES = 100


def get_score_names(spec: Spec) -> tuple[str, ...]:
    """The columns of results.csv that evaluation fills."""
    return (*SCORES, "eval_violations") if spec.has_state_limits else SCORES


def count_violations(spec: Spec, data: Transitions) -> Any:
    """The valid rows, along the last axis, whose `next_obs` is outside the state limits."""
    low, high = spec.state_limits
    return (((data.next_obs < low) | (data.next_obs > high)).any(-1) & data.valid).sum(-1)


def run_episodes(task: StaticTask, *arguments: Any) -> Transitions:
    """`run_greedy_episodes` of either kind of environment."""
    return (HostRollout() if task.is_host else rollout).run_greedy_episodes(task, *arguments)


def split_episodes(task: StaticTask, episode_count: int) -> list[np.ndarray]:
    """Batches of episode indices, all of one size. The last may run past `episode_count`."""
    limit = max(1, min(MAX_BATCH_EPISODES, MAX_BATCH_ROWS // task.env.eval_steps))
    batch_count = -(-episode_count // limit)
    return list(np.arange(batch_count * -(-episode_count // batch_count)).reshape(batch_count, -1))


def evaluate_policy(
    task: StaticTask, learner: Learner, state: Any, root_key: Any, trial: Any, episode_count: int
) -> dict[str, Array]:
    """The scores after a trial. `eval_return` is NaN if any step was not finite."""

    def score_batch(indices: Any) -> Array:
        return _score_episodes(task, run_episodes(task, learner, state, root_key, trial, indices))

    batches = split_episodes(task, episode_count)
    if isinstance(trial, jax.core.Tracer):
        scores = jax.lax.map(score_batch, np.stack(batches))
    else:
        scores = np.stack([np.asarray(score_batch(indices)) for indices in batches])
    return _summarize_scores(task, scores.reshape(-1, 4)[:episode_count])


@functools.partial(jax.jit, static_argnums=0)
def _score_episodes(task: StaticTask, episodes: Transitions) -> Array:
    """The return, success, steps to the goal and violations (n, 4) of each episode."""
    returns = episodes.reward.sum(1, where=episodes.valid)
    returns = jnp.where(is_finite_row(episodes).all(1), returns, jnp.nan)
    columns = returns, *jax.vmap(task.env.judge)(episodes), count_violations(task.spec, episodes)
    return jnp.stack(columns, axis=1, dtype=float)


@functools.partial(jax.jit, static_argnums=0)
def _summarize_scores(task: StaticTask, scores: Array) -> dict[str, Array]:
    returns, successes, steps_to_goal, violations = scores.T
    summary = {
        "eval_return": returns.mean(),
        "success_rate": successes.mean(),
        "steps_to_goal": steps_to_goal.mean(),
        "solved": jnp.asarray(task.env.compute_solved(returns, successes), float),
        "eval_violations": violations.sum(),
    }
    return {name: summary[name] for name in get_score_names(task.spec)}
