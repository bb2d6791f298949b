"""A learner that the user's own control loop drives, as on real hardware."""

import contextlib
import dataclasses
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from numpy.typing import ArrayLike

from jaxmarl_gp.buffer import concatenate
from jaxmarl_gp.io.atomic_write import lock_directory
from jaxmarl_gp.io.metadata import build_metadata
from jaxmarl_gp.io.record import SCORES, Record
from jaxmarl_gp.io.run_directory import RunDirectory
from jaxmarl_gp.io.serialization import find_reward
from jaxmarl_gp.protocols import Learner
from jaxmarl_gp.training.fingerprint import LearnerScope, observes_companions, to_arrays
from jaxmarl_gp.training.load import load
from jaxmarl_gp.training.policy import (
    Policy,
    format_action,
    init_carry,
    requires_history,
    select_action,
    validate_array,
)
from jaxmarl_gp.training.precompile import precompile_updates
from jaxmarl_gp.training.prng import make_root_key
from jaxmarl_gp.training.record_update import LearningError, apply_update, load_state
from jaxmarl_gp.training.run import Run
from jaxmarl_gp.training.update import get_learned_steps
from jaxmarl_gp.types import Spec, Status, StepContext, Transitions, validate_integer

BOUND_TOLERANCE = 1e-6  # relative to the action range: a bound may be rounded to float32


class _Cursor(NamedTuple):
    """The position in a trial before one step."""

    step: int = 0
    carry: Any = None  # at step 0, the learner's initial carry is used
    previous_action: Any = None


class _Proposal(NamedTuple):
    """An action that `act` returned and `observe` has not yet confirmed."""

    obs: np.ndarray
    explore: bool
    before: _Cursor
    after: _Cursor


class Agent:
    """Call `act` and `observe` at each step, and `learn` whenever the system can wait.

    All fitting and compiling happens in the constructor, `precompile` and `learn`, never in `act`.

    Args:
        learner: Such as `CPT()`.
        spec: The system's dimensions, bounds and limits.
        seed: The seed of the learner's random draws.
        baseline_policy: A safe controller `obs -> action` to start from. It may be any Python
            callable, and is called exactly once in each `act`.
    """

    def __init__(
        self,
        learner: Learner,
        spec: Spec,
        seed: int = 0,
        baseline_policy: Callable[[np.ndarray], ArrayLike] | None = None,
        *,
        _record: Record | None = None,
    ) -> None:
        self.spec = dataclasses.replace(spec, supports_set_state=False)
        self.learner, self.baseline_policy = learner.specialize(self.spec), baseline_policy
        self._record = _record or Record(validate_integer("seed", seed, 0))
        self._scope = LearnerScope(self.learner, self.spec)
        self._new_rows: list[Transitions] = []  # not yet in the record
        self._trial = int(data.trial.max()) + 1 if (data := self._record.transitions) else 1
        self._cursor = _Cursor()
        self._proposal: _Proposal | None = None
        with self._scope():
            inputs = to_arrays(self.learner), make_root_key(self._record.seed)
            self._arrays, self._root_key = jax.device_put(inputs)
            self._set_state(load_state(self.learner, self.spec, self._record))

    def act(self, obs: ArrayLike, explore: bool = True) -> np.ndarray:
        """The exploring or the greedy action (action_dim,) for `obs` (state_dim,).

        A single discrete action is one integer. Until `observe`, another call answers for the same
        step, except that a new `obs` with the same `explore` means that the action was applied.
        """
        spec, obs = self.spec, validate_array("obs", obs, (self.spec.state_dim,))
        if not (explore or self._record.trials):
            raise ValueError("there is no policy yet: call learn first")
        cursor, baseline = self._cursor, None
        if (last := self._proposal) and np.array_equal(obs, last.obs):
            cursor = last.before
        elif last and last.explore == explore:
            cursor = last.after
        if self.baseline_policy:
            baseline = self.baseline_policy(obs.copy())
            baseline = validate_array("the baseline action", baseline, (spec.action_dim,))
            baseline = baseline.clip(spec.action_low, spec.action_high)
        after = self._advance(self._state, cursor, obs, baseline, explore)
        if not np.isfinite(after.previous_action).all():
            raise LearningError(f"the policy has no finite action at {obs}")
        self._proposal = _Proposal(obs, explore, cursor, after)
        return format_action(spec, after.previous_action.copy())

    def observe(
        self,
        obs: ArrayLike,
        action: ArrayLike,
        reward: float | None,
        next_obs: ArrayLike,
        terminated: bool = False,
        truncated: bool = False,
        companion_action: ArrayLike | None = None,
    ) -> None:
        """Record a step, with the action that was really applied.

        `reward` may be None if the learner has a reward function. `companion_action` is required
        if it observes actions. A trial ends when it is terminated or truncated, after
        `spec.trial_steps` steps, or at `end_trial`.
        """
        spec = self.spec
        if terminated and not spec.terminates:
            raise ValueError("this episode terminated, so the spec needs terminates=True")
        obs = validate_array("obs", obs, (spec.state_dim,))
        next_obs = validate_array("next_obs", next_obs, (spec.state_dim,))
        action = _validate_action(spec, action)
        if reward is None:
            if (reward_function := find_reward(self.learner)) is None:
                raise ValueError("reward is None, but the learner has no reward function")
            with self._scope():
                reward = reward_function(obs, action, next_obs)  # type: ignore[assignment]
        row: Any = obs, action, validate_array("reward", reward, (1,))[0], next_obs
        companions: Any = None
        if observes_companions(self.learner, spec):
            if companion_action is None:
                raise ValueError("companion_action is required with observe_actions=True")
            companions = validate_array("companion_action", companion_action, (spec.companion_dim,))
        flags: Any = bool(terminated), self._trial, True, companions
        carry = self._proposal.after.carry if self._proposal else self._cursor.carry
        if not self._proposal and self._requires_history:  # the caller selected this action
            baseline = action if self.baseline_policy else None
            carry = self._advance(self._state, self._cursor, obs, baseline, False).carry
        self._new_rows.append(Transitions(*row, *flags))
        self._cursor, self._proposal = _Cursor(self._cursor.step + 1, carry, action), None
        if terminated or truncated or self._cursor.step == spec.trial_steps:
            self.end_trial()

    def end_trial(self) -> None:
        """Report that the system was reset, if the last `observe` could not know it."""
        self._trial += self._cursor.step > 0
        self._cursor, self._proposal = _Cursor(), None

    def learn(self) -> dict[str, Any]:
        """Update the policy from all that was observed, and return the learner's diagnostics.

        In the middle of a trial, that trial continues under the new policy.
        """
        record = self._flush_transitions()
        if not record.env_steps:
            raise ValueError("there is nothing to learn from: call observe first")
        if record.env_steps > get_learned_steps(record):
            with self._scope():
                self._record, state = apply_update(self.learner, self.spec, record, self._state)
                self._set_state(state)
        return {k: v[-1].item() for k, v in self._record.results.items() if k not in SCORES}

    def precompile(self, steps: int) -> None:
        """Compile now what `learn` and `act` need until `steps` steps have been observed in all."""
        first = self._flush_transitions().env_steps + 1 if self.learner.keeps_history else 1
        with self._scope():
            row_counts = first, validate_integer("steps", steps)
            for state in precompile_updates(self.learner, self.spec, self._state, *row_counts):
                self._compile_act(state)

    def policy(self) -> Policy:
        """The current greedy policy."""
        if not self._record.trials:
            raise ValueError("there is no policy yet: call learn first")
        return Policy(self.learner, self.spec, self._state, scope=self._scope)

    def run(self) -> Run:
        """The agent as a run of one seed, for its model, transitions and results."""
        record = self._flush_transitions()
        return Run(self.learner, self.spec, {record.seed: record}, record.trials)

    def save(self, out: str | os.PathLike[str]) -> None:
        """Store all that was observed and learned, in a new directory or over an earlier save."""
        run, directory = self.run(), RunDirectory(Path(out))
        metadata = build_metadata(self.learner, self.spec, None, run.seeds, run.trials)
        with lock_directory(directory.path):
            directory.overwrite(metadata, self._record, self.learner)
            directory.write_results(run.results)

    @classmethod
    def load(
        cls,
        directory: str | os.PathLike[str],
        seed: int | None = None,
        baseline_policy: Callable[[np.ndarray], ArrayLike] | None = None,
        **supplied: Any,
    ) -> Self:
        """Continue, with a new trial, from what `save`, `fit` or `train` stored.

        Args:
            directory: The stored run.
            seed: By default its first.
            baseline_policy: As for the constructor. It is never stored.
            **supplied: Your own `reward` or `learner`, as for `load`.
        """
        run = load(directory, **supplied)
        record = run.record(run.seeds[0] if seed is None else seed)
        if record.status not in (Status.OK, Status.INSUFFICIENT_DATA):
            raise ValueError(f"seed {record.seed} failed: {record.cause}")
        record = dataclasses.replace(record, status=Status.OK, cause="")
        return cls(run.learner, run.spec, record.seed, baseline_policy, _record=record)

    def _advance(
        self, state: Any, cursor: _Cursor, obs: np.ndarray, baseline: Any, explore: bool
    ) -> _Cursor:
        """The cursor after the learner's action."""
        step, carry, previous = cursor
        if previous is None:
            previous = self.spec.neutral_action if baseline is None else baseline
        inputs: Any = obs, np.int64(step), previous, baseline
        keys = self._root_key, np.int64(self._trial), np.bool_(explore)
        with self._scope():
            carry = init_carry(self.spec, self._arrays, state) if carry is None else carry
            action, carry = select_action(
                self.spec, self._arrays, state, carry, StepContext(*inputs), *keys
            )
        return _Cursor(step + 1, carry, np.asarray(action))

    def _set_state(self, state: Any) -> None:
        self._state = jax.device_put(state)
        self._requires_history = requires_history(self.learner, self.spec, state)
        with contextlib.suppress(ValueError):  # a learner with no policy raises this again in `act`
            self._compile_act(self._state)

    def _compile_act(self, state: Any) -> None:
        baseline = self.spec.neutral_action if self.baseline_policy else None
        self._advance(state, _Cursor(), np.zeros(self.spec.state_dim), baseline, True)

    def _flush_transitions(self) -> Record:
        if rows := self._new_rows:
            data = concatenate(
                self._record.transitions, jax.tree.map(lambda *x: np.stack(x), *rows)
            )
            steps = self._record.env_steps + len(rows)
            self._record = dataclasses.replace(self._record, transitions=data, env_steps=steps)
            self._new_rows = []
        return self._record


def _validate_action(spec: Spec, values: ArrayLike) -> np.ndarray:
    action = validate_array("action", values, (spec.action_dim,))
    valid = action.clip(spec.action_low, spec.action_high)
    tolerance = BOUND_TOLERANCE * np.subtract(spec.action_high, spec.action_low)
    if (abs(action - (valid := valid.round() if spec.discrete else valid)) > tolerance).any():
        raise ValueError(
            f"action must be {'integers ' * spec.discrete}from {spec.action_low} to "
            f"{spec.action_high}, got {action}"
        )
    return valid
