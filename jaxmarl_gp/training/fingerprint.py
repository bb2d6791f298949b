"""Cache keys that change with the user's code.

`jax.jit` keys on a function's identity, so it would keep using the old value of a global or of a
mutable attribute. Each entry point therefore traces the user's code again, and a hash of the
resulting program joins JAX's cache keys. Unchanged code still reuses its compiled programs.
"""

import contextlib
import dataclasses
import functools
import hashlib
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np

from jaxmarl_gp.buffer import get_capacity, make_empty
from jaxmarl_gp.envs.base import Environment, Task
from jaxmarl_gp.gp.precision import is_traced
from jaxmarl_gp.gp.threads import limit_blas_threads
from jaxmarl_gp.protocols import Learner
from jaxmarl_gp.training.compilation import release_excess_programs
from jaxmarl_gp.types import Spec, StepContext

# Its value, a hash of the user's code in a learner, is part of the cache key of every `jit`.
user_code_context = jax.make_user_context(None)


class StaticTask:
    """A task as a static argument of `jit`, equal to another only if their programs are too.

    Attributes:
        spec: What the learner is told: the environment's own, unless it was trained on another.
    """

    def __init__(self, env: Task, learner: Learner, spec: Spec | None = None) -> None:
        self.env: Any = env
        self.spec = spec or env.spec
        self.has_companions = observes_companions(learner, self.spec) and self.spec == env.spec
        self.is_host = not isinstance(env, Environment)
        self.max_episode_steps = max(self.spec.trial_steps, env.eval_steps)
        with jax.enable_x64(True):
            digest = _hash_program(lambda: self._call_methods())
        self._key = digest, self.spec, self.has_companions, env.eval_steps, env.eval_episodes
        try:
            self._hash = hash((self._key, env))
        except TypeError:  # the environment has array fields, which may be traced
            self._key, self._hash = (object(), *self._key[1:]), id(self)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: Any) -> bool:
        return isinstance(other, StaticTask) and (self._key, self.env) == (other._key, other.env)

    def _call_methods(self) -> Any:
        episode = jax.tree.map(jnp.asarray, make_empty(self.spec, self.env.eval_steps))
        outputs = [self.env.judge(episode), self.env.compute_solved(episode.reward, episode.reward)]
        if not self.is_host:
            env, key = self.env.at_trial(jnp.ones((), int)), jax.random.key(0)
            state, _ = first = env.reset(key)
            outputs += [first, env.step(state, episode.action[0], key)]
            if self.env.spec.supports_set_state:
                outputs.append(env.make_state(episode.obs[0]))
            if self.has_companions:
                outputs.append(env.get_companion_action(state, key))
        return outputs


class LearnerScope:
    """`with scope():` enables float64, and keys every `jit` on the user's code in a learner.

    It also limits BLAS to one thread: a learner's matrices are small, and seeds share the cores.

    Attributes:
        digest: The hash of that code, or None if there is none.
        only_rewards: Whether reward functions are all of it.
    """

    def __init__(self, learner: Learner, spec: Spec) -> None:
        release_excess_programs()
        user_code = dict(_find_user_code(learner, ""))
        self.digest: Hashable = None
        self.only_rewards = all(path.endswith(".reward") for path in user_code)
        if not user_code:
            return
        buffer = make_empty(spec, get_capacity(1), observes_companions(learner, spec))

        def call_rewards() -> Any:
            step = jnp.zeros(spec.state_dim), jnp.zeros(spec.action_dim), jnp.zeros(spec.state_dim)
            return [reward(*step) for reward in user_code.values()]

        def call_methods(learner: Learner, data: Any) -> Any:
            key = jax.random.key(0)
            context = StepContext(data.obs[0], data.trial[0], data.action[0])
            state, info = learner.update(spec, learner.init(spec, key), data, key)
            carry = learner.init_carry(spec, state)
            return state, info, learner.act(spec, state, carry, context, key, explore=data.valid[0])

        # The signature of a reward is known. Any other code is reached through the whole learner.
        with jax.enable_x64(True), user_code_context(object()):
            if self.only_rewards:
                self.digest = _hash_program(call_rewards)
            else:
                self.digest = _hash_program(call_methods, to_arrays(learner), buffer)

    @contextlib.contextmanager
    def __call__(self) -> Iterator[None]:
        with jax.enable_x64(True), user_code_context(self.digest), limit_blas_threads():
            yield


class Workload:
    """The static part of training. It is traced on first use, by the process that uses it."""

    def __init__(self, env: Task, learner: Learner) -> None:
        self.env, self.learner = env, learner

    @functools.cached_property
    def task(self) -> StaticTask:
        return StaticTask(self.env, self.learner)

    @functools.cached_property
    def scope(self) -> LearnerScope:
        return LearnerScope(self.learner, self.env.spec)


def observes_companions(learner: Learner, spec: Spec) -> bool:
    """Whether transitions record `companion_action`."""
    return bool(getattr(learner, "observe_actions", False) and spec.companion_dim)


def to_arrays(tree: Any) -> Any:
    """The tree with 64-bit, strongly typed leaves, so that no value costs a compile. Needs x64."""

    def convert(leaf: Any) -> Any:
        xp = jnp if is_traced(leaf) else np
        dtype = xp.asarray(leaf).dtype
        return xp.asarray(leaf, {"f": np.float64, "i": np.int64}.get(dtype.kind, dtype))

    return jax.tree.map(convert, tree)


def _find_user_code(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    """The callables and the objects of foreign classes in a learner, by field path."""
    if isinstance(value, tuple | list):
        for index, item in enumerate(value):
            yield from _find_user_code(item, f"{path}[{index}]")
    elif dataclasses.is_dataclass(value) and type(value).__module__.startswith("jaxmarl_gp."):
        for field in dataclasses.fields(value):
            yield from _find_user_code(getattr(value, field.name), f"{path}.{field.name}")
    elif not (value is None or np.isscalar(value) or isinstance(value, np.ndarray | jax.Array)):
        yield path, value


def _hash_program(function: Callable[..., Any], *arguments: Any) -> Hashable:
    """A hash of the function's program and constants, or else an object that equals no other."""
    try:
        jaxpr = jax.make_jaxpr(function)(*arguments)
    except Exception:  # either it needs concrete values, or the real call will raise this again
        return object()
    if is_traced(jaxpr.consts):
        return object()
    # The printed jaxpr omits the constants of nested calls, which the lowered text includes.
    program = jax.jit(jax.extend.core.jaxpr_as_fun(jaxpr), keep_unused=True)
    shapes = [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in jaxpr.in_avals]
    return hashlib.sha256(program.lower(*shapes).as_text().encode()).hexdigest()
