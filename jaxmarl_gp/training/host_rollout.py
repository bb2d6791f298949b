"""`rollout` for host environments: Python steps the simulator, and JAX selects the actions."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxmarl_gp.buffer import make_empty, stack
from jaxmarl_gp.protocols import Learner
from jaxmarl_gp.training.fingerprint import StaticTask
from jaxmarl_gp.training.policy import init_carry, select_action
from jaxmarl_gp.training.prng import derive_reset_seed
from jaxmarl_gp.training.rollout import Actor, Episode
from jaxmarl_gp.types import StepContext, Transitions


class SimulatorError(RuntimeError):
    """A host simulator raised an exception."""


class HostRollout(contextlib.ExitStack):
    """The functions of `rollout` as methods. Leaving the context closes a trial's simulator."""

    def start_trial(
        self, task: StaticTask, learner: Learner, state: Any, root_key: Any, trial: int
    ) -> Episode:
        episode = _reset(self, task, derive_reset_seed(int(root_key[1]), int(trial)))
        return episode._replace(carry=init_carry(task.spec, learner, state))

    def advance_episode(
        self,
        task: StaticTask,
        learner: Learner,
        state: Any,
        root_key: Any,
        trial: int,
        episode: Episode,
        stop: int,
        explore: Any,
    ) -> tuple[Episode, Transitions]:
        learner, *fixed = jax.device_put((learner, root_key, np.int64(trial), explore))
        select = functools.partial(select_action, task.spec, learner, state)
        return _advance(task, lambda *step: select(*step, *fixed), trial, episode, stop)

    def replay_trial(
        self, task: StaticTask, root_key: Any, trial: int, actions: np.ndarray, stop: int
    ) -> Transitions:
        def act(carry: Any, context: StepContext) -> tuple[Any, Any]:
            return actions[context.step], carry

        with contextlib.ExitStack() as simulators:
            episode = _reset(simulators, task, derive_reset_seed(int(root_key[1]), int(trial)))
            rows = _advance(task, act, trial, episode, stop)[1]
        return jax.tree.map(lambda column: column[: len(actions)], rows)

    def run_greedy_episodes(
        self,
        task: StaticTask,
        learner: Learner,
        state: Any,
        root_key: Any,
        trial: int,
        indices: np.ndarray,
    ) -> Transitions:
        """Episode `index` starts from `reset(seed=index)`."""
        steps, carry = task.env.eval_steps, init_carry(task.spec, learner, state)

        def run_episode(index: int) -> Transitions:
            with contextlib.ExitStack() as simulators:
                episode = _reset(simulators, task, index)._replace(carry=carry)
                arguments = root_key, trial, episode, steps, np.False_
                return self.advance_episode(task, learner, state, *arguments)[1]

        return stack([run_episode(index) for index in indices.tolist()], steps)


def _reset(simulators: contextlib.ExitStack, task: StaticTask, seed: int) -> Episode:
    """An episode in a new simulator, which `simulators` closes."""
    with _wrap_simulator_errors():
        simulator = task.env.open()
        simulators.callback(_wrap_simulator_errors()(simulator.close))
        obs = np.array(simulator.reset(seed), float).reshape(task.spec.state_dim)
    return Episode(simulator, None, obs, np.array(task.spec.neutral_action), None, np.True_, 0)


def _advance(
    task: StaticTask, act: Actor, trial: int, episode: Episode, stop: int
) -> tuple[Episode, Transitions]:
    """Step until `stop`. Of the rows (task.max_episode_steps,), only the new ones are valid."""
    simulator, _, obs, action, carry, running, step = episode
    rows: Any = make_empty(task.spec, task.max_episode_steps, task.has_companions)
    rows.trial[:] = trial
    while step < stop and running:
        inputs: Any = obs, np.int64(step), action
        selected, carry = act(carry, StepContext(*inputs))
        action = np.asarray(selected).reshape(action.shape)
        rows.obs[step], rows.action[step], rows.valid[step] = obs, action, True
        # The row reports a non-finite number, but the simulator is never sent one.
        if running := np.isfinite(obs).all() & np.isfinite(action).all():
            with _wrap_simulator_errors():
                next_obs, reward, terminated, truncated = simulator.step(action.copy())
                rows.next_obs[step], rows.reward[step] = next_obs, reward
                rows.terminated[step], running = terminated, not (terminated or truncated)
                if task.has_companions:
                    rows.companion_action[step] = simulator.get_companion_action()
        obs, step = rows.next_obs[step].copy(), step + 1
    return Episode(simulator, None, obs, action, carry, np.bool_(running), step), rows


@contextlib.contextmanager
def _wrap_simulator_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise SimulatorError(f"{type(error).__name__}: {error}") from error
