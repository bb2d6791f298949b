"""Training as pure functions, for the user's own `jit` and `vmap`."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmarl_gp.buffer import get_capacity, pack
from jaxmarl_gp.envs.base import Environment
from jaxmarl_gp.protocols import Learner
from jaxmarl_gp.training.fingerprint import Workload, to_arrays
from jaxmarl_gp.training.float64_call import call_in_float64
from jaxmarl_gp.training.trial import (
    TrialRequest,
    TrialState,
    advance_seed,
    count_trial_rows,
    get_update_steps,
    init_state,
    specialize_learner,
)
from jaxmarl_gp.types import validate_integer

Metrics = dict[str, Array]


def make_train(
    learner: Learner, env: Environment, *, trials: int = 5
) -> Callable[[Array], tuple[TrialState, Metrics]]:
    """Whole training as one pure function `train(key) -> (state, metrics)`.

    It computes in float64 whatever the caller's setting. `jax.random.key(seed)` draws what
    `mg.train` draws for that seed. `metrics` has the columns of results.csv, each (trials,), with
    integer codes for labels and for `status`. `Run.from_state` gives policies and models.

    Args:
        learner: Its leaves may be traced.
        env: A JAX environment. Its physical parameters may be traced.
        trials: The number of trials.
    """
    workload, trials = _prepare(learner, env), validate_integer("trials", trials)
    learner, spec = workload.learner, env.spec
    size = _get_buffer_size(learner, env, trials)
    update_steps = [get_update_steps(learner, spec, n * spec.trial_steps) for n in range(trials)]

    def train(key: Array) -> tuple[TrialState, Metrics]:
        root_key, steps = _get_root_key(key), np.stack(update_steps)
        return _call(workload, lambda arrays: _train(workload.task, size, arrays, root_key, steps))

    return train


def run_trial(
    learner: Learner, env: Environment, seed: Any, trial: int, state: TrialState | None = None
) -> tuple[TrialState, Metrics]:
    """One trial of one seed and its row of results, as a pure function to `vmap` and `jit`.

    It computes in float64, and draws what `mg.train` draws. After a row whose `status` is not 0,
    the state no longer changes.

    Args:
        learner: Its leaves may be traced.
        env: A JAX environment. Its physical parameters may be traced.
        seed: May be traced.
        trial: From 1. It sizes the buffer, so it is a Python int if the learner keeps its history.
        state: What the previous trial returned.
    """
    workload = _prepare(learner, env)
    learner, spec = workload.learner, env.spec
    size = _get_buffer_size(learner, env, trial)
    update_steps = get_update_steps(learner, spec, (trial - 1) * spec.trial_steps)

    def advance(arrays: Learner) -> tuple[TrialState, Metrics]:
        root_key = jnp.stack([0, seed]).astype(jnp.uint32)
        start = state or _init_state(workload.task, arrays, root_key, size)
        request = TrialRequest(root_key, to_arrays(trial), update_steps, True)
        start = start._replace(data=pack(start.data, size))
        return _advance_seed(workload.task, arrays, request, start)

    return _call(workload, advance)


_init_state = jax.jit(init_state, static_argnums=(0, 3))
_advance_seed = jax.jit(advance_seed, static_argnums=0)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _train(
    task: Any, buffer_size: int, learner: Learner, root_key: Array, update_steps: Array
) -> tuple[TrialState, Metrics]:
    def advance(state: TrialState, inputs: tuple[Array, Array]) -> tuple[TrialState, Metrics]:
        state, row = advance_seed(task, learner, TrialRequest(root_key, *inputs, True), state)
        return state, {"seed": root_key[1], "trial": inputs[0], **row}

    trials = jnp.arange(1, len(update_steps) + 1)
    return jax.lax.scan(
        advance, init_state(task, learner, root_key, buffer_size), (trials, update_steps)
    )


def _call(workload: Workload, function: Callable[[Learner], Any]) -> tuple[TrialState, Metrics]:
    """`function(learner)` in float64, with metrics in the precision that the caller can use."""
    x64_enabled, scope = jax.config.jax_enable_x64, workload.scope  # type: ignore[attr-defined]

    def call() -> tuple[TrialState, Metrics]:
        with scope():
            state, metrics = function(to_arrays(workload.learner))
        with jax.enable_x64(x64_enabled):
            dtypes = jax.tree.map(lambda leaf: jax.dtypes.canonicalize_dtype(leaf.dtype), metrics)
        return state, jax.tree.map(jax.lax.convert_element_type, metrics, dtypes)

    return call_in_float64(call)


def _prepare(learner: Learner, env: Environment) -> Workload:
    learner = specialize_learner(learner, env)
    if not isinstance(env, Environment):
        raise ValueError(f"JAX cannot trace the host environment {env!r}: use mg.train")
    return Workload(env, learner)


def _get_buffer_size(learner: Learner, env: Environment, trials: int) -> int:
    row_count = count_trial_rows(learner, env.spec)
    return get_capacity(trials * row_count) if learner.keeps_history else row_count


def _get_root_key(key: Array) -> Array:
    """The Threefry data (2,) of one typed or legacy key."""
    is_typed = jnp.issubdtype(jnp.result_type(key), jax.dtypes.prng_key)
    if jnp.shape(key) != (() if is_typed else (2,)):
        raise ValueError(f"train takes one PRNG key, got shape {jnp.shape(key)}: use jax.vmap")
    data = jax.random.key_data(key) if is_typed else jnp.asarray(key, jnp.uint32)
    return data if data.shape == (2,) else jax.random.bits(key, (2,), jnp.uint32)
