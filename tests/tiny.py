"""Tasks and learners that compile in a moment and have known answers."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxmarl_gp.envs.base import Environment, HostEnvironment, Simulator
from jaxmarl_gp.protocols import Learner, static
from jaxmarl_gp.types import Spec, Status


@dataclasses.dataclass(frozen=True)
class Line(Environment):
    """x' = x + push · u and reward −x'², so the best action is −x / push and earns 0."""

    push: float = 2.0
    steps: int = 6
    position_limit: float = np.inf  # an episode ends beyond it
    fault: float = np.inf  # in trial 2, observations beyond it are infinite

    @property
    def spec(self):
        return Spec(
            state_dim=1,
            action_low=(-1,),
            action_high=(1,),
            trial_steps=self.steps,
            terminates=self.position_limit < np.inf,
            supports_set_state=True,
        )

    def reset(self, key):
        x = jax.random.uniform(key, (1,), minval=-1, maxval=1)
        return x, x

    def step(self, state, action, key):
        x = state + self.push * action
        obs = jnp.where(jnp.abs(x) > self.fault, jnp.inf, x)
        return x, obs, self.reward(state, action, x), jnp.abs(x[0]) > self.position_limit

    def reward(self, obs, action, next_obs):
        return -(next_obs[0] ** 2)

    def at_trial(self, trial):
        return dataclasses.replace(self, fault=jnp.where(trial == 2, self.fault, jnp.inf))

    def judge(self, episode):
        return (jnp.abs(episode.next_obs[0, 0]) < 0.05).astype(float), jnp.array(1.0)


@dataclasses.dataclass(frozen=True)
class HostLine(HostEnvironment):
    """The same line in NumPy. Episode `seed` starts at sin(seed)."""

    crash_seed: int = -1
    message: str = "the device is disconnected"
    spec = Line().spec
    eval_episodes = 4

    def open(self):
        return LineSimulator(self.crash_seed, self.message)


@dataclasses.dataclass
class LineSimulator(Simulator):
    crash_seed: int = -1
    message: str = ""

    def reset(self, seed):
        if seed == self.crash_seed:
            raise ConnectionError(self.message)
        self.x = np.sin([seed])
        return self.x.copy()

    def step(self, action):
        self.x = self.x + 2 * action
        return self.x.copy(), -(self.x[0] ** 2), False, False

    def close(self):
        pass


class LinearModel(NamedTuple):
    push: jax.Array  # 0 before any data
    sums: jax.Array
    unused: None = None

    def predict(self, obs, action):
        return obs + np.asarray(self.push) * action, np.zeros_like(obs)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LeastSquaresLearner(Learner):
    """Estimates the push by least squares on all its transitions."""

    gain: float = 1.0
    ridge: float = 0.1
    noise: float = 0.3
    reward: object = static(None)
    label: str = static("")

    def specialize(self, spec):
        if isinstance(self.ridge, float) and self.ridge < 0:
            raise ValueError("ridge must not be negative")
        return self

    def estimate_memory(self, spec, row_count):
        return 8 * row_count**2

    def init(self, spec, key):
        return LinearModel(jnp.zeros(()), jnp.zeros(2))

    def update(self, spec, state, data, key):
        action, change = data.action[:, 0], (data.next_obs - data.obs)[:, 0]
        sums = jnp.stack([action * change, action**2]).sum(1, where=data.valid)
        if not self.keeps_history:
            sums += state.sums
        push = sums[0] / (sums[1] + self.ridge)
        status = jnp.where(jnp.isfinite(self.gain * push), Status.OK, Status.FIT_FAILED)
        info = {"push": push, "rows": data.valid.sum(), "draw": jax.random.uniform(key)}
        return LinearModel(push, sums), info | {"status": status}

    def act(self, spec, state, carry, context, key, *, explore):
        random = spec.sample_action(jax.random.fold_in(key, context.step))
        greedy = jnp.clip(-self.gain * context.obs[:1] / state.push, -1, 1)
        action = greedy + jnp.where(explore, self.noise * random, 0)
        return jnp.where(state.push == 0, jnp.where(explore, random, 0), action), carry

    def get_model(self, spec, state, agent=None):
        return state


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class RecursiveLeastSquaresLearner(LeastSquaresLearner):
    """The same estimate from running sums, so its size is fixed."""

    keeps_history = False


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class IncrementalLearner(LeastSquaresLearner):
    """Also updates before steps 1 and 4 of its first trial, and is called without `jit`."""

    compiles_stages = True

    def get_update_steps(self, spec, prior_steps):
        return () if prior_steps else (1, 4)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class BrokenLearner(LeastSquaresLearner):
    """Passes validation, and raises in `update`."""

    def update(self, spec, state, data, key):
        raise ArithmeticError("a bug in the learner")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class IntegratingLearner(LeastSquaresLearner):
    """Its action is the sum of the episode's observations, or else the baseline's action."""

    def requires_history(self, spec, state):
        return True

    def init_carry(self, spec, state):
        return 0.0

    def act(self, spec, state, carry, context, key, *, explore):
        total = carry + context.obs[0]
        return total[None] if context.baseline_action is None else context.baseline_action, total


def negative_distance(obs, action, next_obs):
    """A user's own reward function."""
    return -jnp.abs(next_obs[0])
