"""Copies of gymnax and JaxMARL environments whose `step` does not reset, with their wrappers.

Both libraries reset inside `step`, which discards an episode's last observation. Their `step_env`
does not, but wrappers forward it to the bare environment, so calling it would skip them.
"""

from typing import Any


def _reset_gymnax(self: Any, key: Any, params: Any = None) -> Any:
    return self.reset_env(key, self.default_params if params is None else params)


def _step_gymnax(self: Any, key: Any, state: Any, action: Any, params: Any = None) -> Any:
    params = self.default_params if params is None else params
    obs, state, reward, terminated, info = self.step_env(key, state, action, params)
    truncated = self.is_truncated(state, params)
    info = {**info, "terminated": terminated, "truncated": truncated, "final_observation": obs}
    return obs, state, reward, terminated, truncated, info


def _step_jaxmarl(self: Any, key: Any, state: Any, actions: Any, reset_state: Any = None) -> Any:
    return self.step_env(key, state, actions)


def remove_auto_reset(env: Any) -> Any:
    """A shallow copy of `env` and of each environment that it wraps. `env` is unchanged."""
    cls, attributes = type(env), vars(env)
    wrapped = {name: remove_auto_reset(v) for name, v in attributes.items() if _is_environment(v)}
    is_traversable = wrapped or hasattr(cls, "step_env")
    if "step" in attributes or hasattr(cls, "batch_step") or not is_traversable:
        raise ValueError(
            f"cannot step {cls.__name__} without its automatic reset: a wrapper must be unbatched, "
            "define `step` as a method, and hold the environment that it wraps in an attribute"
        )
    methods: dict[str, Any] = {"step": _step_jaxmarl}
    if hasattr(env, "default_params") and not hasattr(env, "agents"):
        methods = {"step": _step_gymnax, "reset": _reset_gymnax}
    if is_wrapper(env):  # one that defines only `step_env` takes effect as an environment would
        names = [name for name in methods if hasattr(cls, f"{name}_env") and not hasattr(cls, name)]
        cls = type(cls.__name__, (cls,), {name: methods[name] for name in names})
    else:
        # Replace the library's methods only, so that a subclass's `step` still runs above them.
        library_class = next(base for base in cls.__mro__ if _is_library_class(base))
        patched = type(cls.__name__, (library_class,), methods)
        cls = patched if cls is library_class else type(cls.__name__, (cls, patched), {})
    copy: Any = object.__new__(cls)
    vars(copy).update(attributes | wrapped)
    return copy


def is_wrapper(env: Any) -> bool:
    return not any(cls.__name__ in ("Environment", "MultiAgentEnv") for cls in type(env).__mro__)


def _is_environment(value: Any) -> bool:
    return not isinstance(value, type) and callable(getattr(value, "step_env", None))


def _is_library_class(cls: type) -> bool:
    return cls.__module__.partition(".")[0] in ("gymnax", "jaxmarl")
