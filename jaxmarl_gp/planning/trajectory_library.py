"""Trajectories that are optimized at each update, as warm starts for acting."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from jaxmarl_gp.model_protocols import Experience
from jaxmarl_gp.planning.control_problem import ControlTask
from jaxmarl_gp.planning.ilqr import BATCH_SIZE, Trajectory, select_best, select_guess, solve_ilqr
from jaxmarl_gp.planning.initial_guesses import (
    extract_best_episode,
    make_open_loop_guesses,
    roll_out_policy_gp,
    sample_controls,
    shift_trajectory,
    stack_trajectories,
)

LIBRARY_SIZE, GUESS_COUNT = 6, 32
GUESS_AMPLITUDES = np.linspace(0.5, 1.5, GUESS_COUNT)  # small ones stay at the start's optimum
VARIANT_STARTS, VARIANT_ENDS = (0, 0, 0, 0, 1, 2, 4, 6), (0, 0, -1, 1, 0, 0, 0, 0)  # node offsets
STAGE_COUNT, STAGE_ITERATIONS = 3, 20  # only a saturating reward has stage 0


def optimize_library(
    task: ControlTask, previous: Trajectory, data: Experience, key: Array
) -> Trajectory:
    """Good trajectories (LIBRARY_SIZE, ...) from the episodes' initial states.

    Each entry has one kind of guess, which keeps the library diverse: the best previous entry, the
    best episode so far, GR_π, and then random controls. So the model never expects less of the new
    library than of the previous one.
    """
    starts = task.statistics.starts
    known = stack_trajectories(select_best(previous), extract_best_episode(task, data))

    def optimize_entry(entry: tuple[Array, Array]) -> Trajectory:
        index, key = entry
        guess = jax.tree.map(lambda leaf: leaf[jnp.minimum(index, 1)], known)
        is_known = (index < 2) & guess.states.any()
        start = task.augment(starts[index % len(starts)], task.query.previous_action)
        start = jnp.where(is_known, guess.states[0], start)
        guess = optax.tree.where(is_known, guess, roll_out_policy_gp(task, start))
        is_random = ~is_known & ((index != 2) | ~task.has_values)
        guesses = make_open_loop_guesses(sample_controls(task, key, GUESS_AMPLITUDES), len(start))
        guesses = jax.tree.map(lambda a, b: jnp.where(is_random, a, b), guesses, guess)
        first_stage = jnp.where(task.statistics.is_saturating & (index > 0), 0, 1)

        def run_stage(stage: Array, guesses: Trajectory) -> Trajectory:
            problem = dataclasses.replace(task, relaxed=stage == 0, is_guess=True).build_problem()
            count = jnp.where(is_random, GUESS_COUNT, BATCH_SIZE)
            count = jnp.where(stage == first_stage, count, len(VARIANT_STARTS))
            guess = select_guess(problem, guesses, start, count)
            return _add_variants(
                task, solve_ilqr(problem, guess, start, STAGE_ITERATIONS).trajectory
            )

        guesses = lax.fori_loop(first_stage, STAGE_COUNT, run_stage, guesses)
        return jax.tree.map(lambda leaf: leaf[0], guesses)

    return lax.map(optimize_entry, (jnp.arange(LIBRARY_SIZE), jax.random.split(key, LIBRARY_SIZE)))


def _add_variants(task: ControlTask, solution: Trajectory) -> Trajectory:
    """The solution, followed by copies that come to rest near its best node, or start later.

    A plan that leaves the goal again, or that waits before it acts, is a local optimum.
    """
    last_nodes = task.find_resting_node(solution) + np.resize(VARIANT_ENDS, GUESS_COUNT)
    nodes = (
        jnp.asarray(np.resize(VARIANT_STARTS, GUESS_COUNT)),
        jnp.clip(last_nodes, 0, task.horizon - 1),
    )
    copies = jax.vmap(shift_trajectory, (None, 0, 0))(solution, *nodes)
    return jax.tree.map(lambda leaf, first: leaf.at[0].set(first), copies, solution)
