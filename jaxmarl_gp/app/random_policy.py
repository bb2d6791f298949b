"""The return of uniformly random actions, which shows whether a run learned anything."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmarl_gp.envs.base import Task
from jaxmarl_gp.protocols import Info, Learner
from jaxmarl_gp.training.train import train
from jaxmarl_gp.types import Spec, StepContext, Transitions

SEED_COUNT = 10  # with this many, a run of two seeds can differ significantly


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class RandomLearner(Learner):
    """Samples every action uniformly. Its state is the data of a PRNG key."""

    def init(self, spec: Spec, key: Array) -> Array:
        return jax.random.key_data(key)

    def update(self, spec: Spec, state: Array, data: Transitions, key: Array) -> tuple[Array, Info]:
        return state, {}

    def act(
        self, spec: Spec, state: Any, carry: Any, context: StepContext, key: Array, *, explore: Any
    ) -> tuple[Array, Any]:
        # Evaluation episodes share the state and the key, so their observations tell them apart.
        obs_bits = context.obs.sum().astype(jnp.float32).view(jnp.uint32)
        step_key = jax.random.fold_in(jax.random.wrap_key_data(state), context.step)
        return spec.sample_action(jax.random.fold_in(step_key, obs_bits)), carry


def evaluate_random_policy(env: Task) -> np.ndarray:
    """The evaluation return of each seed of the random policy that did not fail."""
    results = train(RandomLearner(), env, trials=1, seeds=SEED_COUNT).results
    return results.eval_return.dropna().to_numpy(float)
