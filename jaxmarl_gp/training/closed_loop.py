"""Episodes of a controller on a run's learned model, from the situations in its data."""

import operator
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmarl_gp.action_encoding import encode_action
from jaxmarl_gp.buffer import is_finite_row, pack, select_rows
from jaxmarl_gp.io.host_resources import count_cores
from jaxmarl_gp.model_protocols import FittedModel, History
from jaxmarl_gp.models.identification.preprocessing import join_transitions, wrap_angles
from jaxmarl_gp.models.outliers import mask_outliers
from jaxmarl_gp.objective import Objective
from jaxmarl_gp.training.policy import Policy
from jaxmarl_gp.training.run import Run
from jaxmarl_gp.types import Spec

EPISODE_COUNT = 16  # simulated at once; one size means one compile
MAX_STEPS = 120

# From observations (b, state_dim) and the actions applied before them to actions (b, action_dim)
BatchController = Callable[[np.ndarray, np.ndarray], np.ndarray]


class Scenarios(NamedTuple):
    """Windows of logged episodes. Past its end, a window repeats its last row."""

    obs: np.ndarray  # (t + 1, b, state_dim); a simulation reads row 0 and the exogenous columns
    previous_action: np.ndarray  # (1, b, action_dim) before row 0
    action: np.ndarray  # (t, b, action_dim)
    cost: np.ndarray  # (t, b) minus the reward
    is_logged: np.ndarray  # (t, b)

    def select(self, indices: np.ndarray) -> Self:
        return type(self)(*(field[:, indices] for field in self))


class Episodes(NamedTuple):
    """Simulated steps, with leading axes (t, b)."""

    obs: np.ndarray
    action: np.ndarray
    next_obs: np.ndarray
    cost: np.ndarray  # minus the reward
    survival: np.ndarray  # the probability that the episode has not terminated before the step
    mean_next_obs: np.ndarray  # the model's, without noise or disturbance
    epistemic_std: np.ndarray  # (t, b, state_dim)
    noise_std: np.ndarray  # (t, b, state_dim)


class ClosedLoop:
    """A seed's policy, model and data.

    Attributes:
        data: The transitions, without non-finite rows and sensor glitches.
        scenarios: All windows of the data.
        is_relevant: The observation dimensions (state_dim,) that matter to the reward or a limit.
        increment_std: The root mean square change (state_dim,) of the logged observations.
    """

    data: Any  # `Transitions` of NumPy arrays

    def __init__(self, run: Run, seed: int) -> None:
        self.policy, spec = run.policy(seed), run.spec
        if not isinstance(model := getattr(self.policy.state, "model", None), FittedModel):
            raise ValueError(
                "simulating a policy requires the world model of a single CPT learner, got "
                f"{type(run.learner).__name__}"
            )
        self.spec, self.model, reward = spec, model, getattr(run.learner, "reward", None)
        weight = getattr(reward, "action_change_weight", 0.0)
        self.objective = Objective(reward=reward, action_change_weight=weight)
        data = select_rows(data := run.transitions(seed), is_finite_row(data))
        with self.policy.scope():
            data = jax.device_get(jax.jit(mask_outliers, static_argnums=0)(spec, pack(data)))
        self.data: Any = select_rows(data, data.valid)  # `Transitions` in NumPy
        self.scenarios = self._build_scenarios()
        relevance = np.asarray(getattr(self.policy.state, "relevance", np.ones(spec.state_dim)))
        is_limited = np.isfinite(spec.state_limits).any(0)
        self.is_relevant = (relevance > 0) | is_limited | (not relevance.any())
        self.is_relevant[list(spec.exogenous)] = True
        increments = self.subtract(self.data.next_obs, self.data.obs)
        self.increment_std = np.sqrt(np.mean(increments**2, axis=0))

    def subtract(self, obs: Any, reference: Any) -> np.ndarray:
        return wrap_angles(obs - reference, np.isin(range(self.spec.state_dim), self.spec.angles))

    def simulate(
        self,
        controller: BatchController,
        scenarios: Scenarios,
        rng: np.random.Generator,
        model_errors: Any = 0.0,
        disturbances: Any = 0.0,
    ) -> Episodes:
        """One episode for each scenario, with the model's noise.

        Args:
            controller: A new controller for these episodes.
            scenarios: The initial and the exogenous observations.
            rng: The source of the noise.
            model_errors: Added to each prediction (b, state_dim), in epistemic standard deviations.
            disturbances: Added to each prediction (b, state_dim), in the observation's units.
        """
        obs, previous, steps = scenarios.obs[0], scenarios.previous_action[0], []
        errors, offsets = (np.broadcast_to(a, obs.shape) for a in (model_errors, disturbances))
        with self.policy.scope():
            history, survival = _start_history(self.model, obs, previous), np.ones(len(obs))
            for logged_obs in scenarios.obs[1:]:
                action, noise = controller(obs, previous), rng.standard_normal(obs.shape)
                inputs = history, previous, action, logged_obs, noise, errors, offsets
                history, outputs = _step_model(self.model, self.objective, *inputs)
                next_obs, cost, termination, *moments = jax.device_get(outputs)
                steps.append((obs, action, next_obs, cost, survival, *moments))
                obs, previous, survival = next_obs, action, survival * (1 - termination)
        return Episodes(*map(np.stack, zip(*steps, strict=True)))

    def count_crossings(self, episodes: Episodes) -> int:
        """The episodes that cross a state limit from within it."""
        low, high = self.spec.state_limits
        before, after = (
            ((x < low) | (x > high)).any(-1) for x in (episodes.obs, episodes.next_obs)
        )
        return int((after & ~before).any(0).sum())

    def _build_scenarios(self) -> Scenarios:
        obs, actions, spans = join_transitions(self.data)
        step_count = min(self.spec.trial_steps, MAX_STEPS)
        windows = [(s, a, b) for a, b in spans for s in range(a, b - 1, step_count)]
        starts, first_rows, stops = np.array(windows).T
        # A short remainder of an episode is used only if there is little else.
        is_long = 2 * (lengths := np.minimum(stops - 1 - starts, step_count)) >= np.median(lengths)
        starts, first_rows, stops = starts[is_long], first_rows[is_long], stops[is_long]
        rows = starts + np.arange(step_count + 1)[:, None]
        is_logged, rows = rows[1:] < stops, np.minimum(rows, stops - 1)
        is_first = (starts == first_rows)[:, None]
        previous = np.where(is_first, self.spec.neutral_action, actions[starts - 1])[None]
        obs, actions, rewards = obs[rows], actions[rows[:-1]], self.data.reward
        if self.objective.reward is not None:
            with self.policy.scope():
                steps = self.data.obs, self.data.action, self.data.next_obs
                rewards = np.ravel(jax.vmap(self.objective.reward)(*map(jnp.asarray, steps)))
        rewards = np.insert(rewards, spans[:, 1] - 1 - np.arange(len(spans)), 0.0)[rows[:-1]]
        changes = np.diff(actions, axis=0, prepend=previous)
        costs = self.objective.action_change_weight * (changes**2).sum(-1) - rewards
        return Scenarios(obs, previous, actions, costs * is_logged, is_logged)


def make_batch_controller(policy: Policy) -> BatchController:
    """The policy for one batch of episodes. Under `vmap`, each would wait for the slowest solve."""
    controllers = [policy.make_controller() for _ in range(EPISODE_COUNT)]

    def select_actions(obs: np.ndarray, previous_actions: np.ndarray) -> np.ndarray:
        inputs = np.nan_to_num(obs), np.nan_to_num(previous_actions)
        with ThreadPoolExecutor(count_cores()) as pool:
            actions = list(pool.map(operator.call, controllers, *inputs))
        return np.array(actions, float).reshape(len(obs), -1)

    return select_actions


@jax.jit
def _start_history(model: FittedModel, obs: Array, action: Array) -> History:
    features = encode_action(model.spec, action)
    return jax.vmap(lambda o, a: History.from_rest(o, a, model.max_history))(obs, features)


@jax.jit
def _step_model(model: FittedModel, objective: Objective, *inputs: Any) -> Any:
    spec: Spec = model.spec
    d, is_exogenous = spec.state_dim, np.isin(range(spec.state_dim), spec.exogenous)

    def step(history: History, *inputs: Array) -> tuple[History, tuple[Array, ...]]:
        previous_action, action, logged_obs, noise, model_error, disturbance = inputs
        state, features = model.encode(history), encode_action(spec, action)
        mean, epistemic_variance, noise_variance = model.predict(state, features)
        stds = (jnp.sqrt(jnp.maximum(v[:d], 0)) for v in (epistemic_variance, noise_variance))
        epistemic_std, noise_std = stds
        deviation = epistemic_std * model_error + noise_std * noise + disturbance
        next_state = mean.at[:d].add(deviation * ~is_exogenous)
        termination, terminal_reward = model.predict_termination(next_state)
        reward = objective.compute_reward(model, state, features, next_state)
        cost = objective.action_change_weight * jnp.sum((action - previous_action) ** 2)
        cost -= reward + termination * terminal_reward
        next_obs = jnp.where(is_exogenous, logged_obs, model.decode(next_state))
        outputs = next_obs, cost, termination, model.decode(mean), epistemic_std, noise_std
        return history.advance(features, next_obs), outputs

    return jax.vmap(step)(*inputs)
