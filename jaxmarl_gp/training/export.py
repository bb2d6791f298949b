"""Policies as files that run without this package: a JAX program, or C source."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree

from jaxmarl_gp.io.atomic_write import open_atomic
from jaxmarl_gp.io.c_export import write_c_source
from jaxmarl_gp.training.distillation import ROUNDS, Distillation, distill_policy
from jaxmarl_gp.training.policy import GREEDY, Policy, requires_history, select_action
from jaxmarl_gp.training.run import Run
from jaxmarl_gp.types import StepContext


def export_c(
    run: Run,
    directory: str | os.PathLike[str],
    *,
    seed: int = 0,
    rounds: int = ROUNDS,
    names: Sequence[str] = (),
) -> Distillation:
    """Distill a seed's controller into a policy GP, and write policy.h and policy.c.

    Args:
        run: A run with a `CPT` learner.
        directory: Where to write. Earlier files of those names are replaced.
        seed: The seed's number.
        rounds: Of DAgger. More take longer and imitate the controller more closely.
        names: Those of the state columns, for a comment in policy.h.

    Returns:
        The costs of both controllers on the model.
    """
    distillation = distill_policy(run, seed, rounds)
    write_c_source(distillation.policy, Path(directory), names)
    return distillation


def export_policy(policy: Policy, path: str | os.PathLike[str], *, stateful: bool = False) -> bool:
    """Write the greedy policy as a `jax.export` program for a CPU or a CUDA GPU, in float64.

    By default the program is `action = call(obs)`, and returns what `policy(obs)` does. If the
    policy depends on earlier steps, or with `stateful`, it is one step of a controller:
    `action, carry, status = call(obs, carry)`, where `carry` is a vector that starts as zeros.

    A non-finite observation gives status 1, the same carry and the previous action, which at the
    first step is the valid action nearest to zero.

    Returns:
        Whether the program is stateful.
    """
    spec, learner, state = policy.spec, policy.learner, policy.state
    with policy.scope():
        stateful = (
            stateful or bool(spec.max_action_change) or requires_history(learner, spec, state)
        )
        parts = np.int64(0), spec.neutral_action, policy.initial_carry
        initial, unravel = ravel_pytree(parts)

        def step(obs: Array, carry: Array) -> tuple[Array, Array, Array]:
            index, previous, learner_carry = unravel(jnp.where(carry[0] == 0, initial, carry))
            is_finite = jnp.isfinite(obs).all()
            context = StepContext(jnp.where(is_finite, obs, 0.0), index, previous)
            action, learner_carry = select_action(
                spec, learner, state, learner_carry, context, *GREEDY
            )
            is_valid = is_finite & jnp.isfinite(action).all()
            carry = jnp.where(is_valid, ravel_pytree((index + 1, action, learner_carry))[0], carry)
            action = jnp.where(is_valid, action, previous)[policy.action_slice]
            action = jnp.rint(action).astype(int).squeeze() if spec.discrete else action
            return action, carry, jnp.where(is_valid, 0, 1)

        function: Any = step if stateful else lambda obs: step(obs, initial)[0]
        shapes = [(spec.state_dim,), initial.shape][: 1 + stateful]
        exporter = jax.export.export(jax.jit(function), platforms=["cpu", "cuda"])
        program = exporter(*(jax.ShapeDtypeStruct(shape, float) for shape in shapes))
    with open_atomic(Path(path)) as file:
        file.write(program.serialize())
    return stateful
