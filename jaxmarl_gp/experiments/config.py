"""Learners and environments by name, with settings from the command line or a sweep file."""

import ast
import dataclasses
import math
import re
import shlex
import types
import typing
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from jaxmarl_gp.envs.base import Task
from jaxmarl_gp.envs.registry import find_function, make
from jaxmarl_gp.learners import LEARNERS
from jaxmarl_gp.protocols import Learner
from jaxmarl_gp.training.load import REGISTERED_ENV_NAME, StoredRun, load

KEYWORDS = {"true": True, "false": False, "none": None}


def parse_settings(assignments: Iterable[str]) -> dict[str, Any]:
    """Each KEY=VALUE, whose value is a Python literal, inf, true, false, none, or else a string."""
    settings = {}
    for assignment in assignments:
        key, separator, value = assignment.partition("=")
        if not separator:
            raise ValueError(f"a setting is written KEY=VALUE, got {assignment!r}")
        try:
            settings[key] = ast.literal_eval(re.sub(r"\binf\b", "1e999", value))
        except (ValueError, SyntaxError):
            settings[key] = KEYWORDS.get(value.lower(), value)
    return settings


def get_env_options(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings named `env.OPTION`, by option."""
    return {key[4:]: value for key, value in settings.items() if key.startswith("env.")}


def make_env(name: str, settings: Mapping[str, Any]) -> Task:
    """The named environment with the settings named `env.OPTION`."""
    options = get_env_options(settings)
    nested = {key: options.pop(key) for key in list(options) if "." in key}
    options = {key: _convert_value(key, value, None) for key, value in options.items()}
    try:
        env = make(name, **options)
    except TypeError as error:
        if not options:
            raise
        raise ValueError(f"{name} rejects the options {options}: {error}") from error
    field_types = _get_field_types(env)
    for key, value in options.items():
        _convert_value(key, value, field_types.get(key))
    return _replace_fields(env, nested)


def make_learner(name: str, settings: Mapping[str, Any], env: Task | None = None) -> Learner:
    """The named learner with the other settings. `reward` is `known` or `module:function`."""
    if name not in LEARNERS and ":" not in name:
        raise ValueError(f"unknown learner {name!r}: choose from {', '.join(LEARNERS)}")
    factory = LEARNERS.get(name) or find_function(name)
    own = {key: value for key, value in settings.items() if not key.startswith("env.")}
    if env is None and len(own) < len(settings):
        raise ValueError("a setting env.OPTION needs an environment, and logs have none")
    own |= {key: _find_reward(value, env) for key, value in own.items() if _is_reward(key)}
    if not isinstance(learner := factory(), Learner):
        raise ValueError(f"{name} must return a learner, got {learner!r}")
    if env is None or not env.spec.seats:
        return _replace_fields(learner, own)
    # The learner may become a team, which takes the settings that the learner lacks.
    inner = {
        key: own.pop(key) for key in list(own) if key.split(".")[0] in _get_field_types(learner)
    }
    return _replace_fields(_replace_fields(learner, inner).specialize(env.spec), own, learner)


def load_for_evaluation(
    directory: Path, env: str | None, learner: str | None, settings: Mapping[str, Any]
) -> tuple[StoredRun, Task]:
    """A run and a task to evaluate it in, with the user's own code named on the command line."""
    if fixed := [key for key in settings if key != "reward" and not key.startswith("env.")]:
        raise ValueError(f"{fixed[0]} is fixed by training: set only env.OPTION or reward")
    run = load(directory)
    stored, env_name = run.metadata.get("settings", {}), str(run.metadata.get("env_name", "NAME"))
    if env is None and REGISTERED_ENV_NAME.fullmatch(env_name):
        env = env_name
    trained_in = run.env if env is None else make_env(env, stored if env == env_name else {})
    if trained_in is None:
        hint = f"name it, as in --env {shlex.quote(env_name)}"
        raise ValueError(f"{directory} does not hold its environment: {hint}")
    if learner is not None:
        # The stored name of a reward function is code that a file names, so it is left out.
        plain = {key: value for key, value in stored.items() if not _is_reward(key)}
        run = load(directory, learner=make_learner(learner, {**plain, **settings}, trained_in))
    elif "reward" in settings:
        run = load(directory, reward=_find_reward(settings["reward"], trained_in))
    if env is None or not get_env_options(settings):
        return run, _replace_fields(trained_in, get_env_options(settings))
    return run, make_env(env, {**(stored if env == env_name else {}), **settings})


def _is_reward(key: str) -> bool:
    return key.rpartition(".")[2] == "reward"


def _find_reward(name: Any, env: Any) -> Any:
    """The task's own reward function for `known`, or else the user's `module:function`."""
    if name in (None, "none"):
        return None
    if name != "known":
        return find_function(str(name))
    if not callable(getattr(env, "reward", None)):
        raise ValueError("this task has no known reward function: give reward=module:function")
    return env.reward


def _get_field_types(owner: Any) -> dict[str, Any]:
    """The type of each field that can be set."""
    fields = dataclasses.fields(owner) if dataclasses.is_dataclass(owner) else ()
    return {field.name: field.type for field in fields if field.init}


def _replace_fields(owner: Any, settings: Mapping[str, Any], member: Any = None) -> Any:
    """A dataclass with fields replaced. Dots lead into fields that are dataclasses themselves.

    The error for an unknown setting lists the fields of `owner` and of `member`.
    """
    field_types = _get_field_types(owner)
    changes: dict[str, Any] = {}
    for key, value in settings.items():
        name, _, path = key.partition(".")
        if name not in field_types:
            known = ", ".join(field_types | _get_field_types(member)) or "none"
            raise ValueError(f"unknown setting {name!r}: {type(owner).__name__} has {known}")
        if path:
            changes[name] = _replace_fields(changes.get(name, getattr(owner, name)), {path: value})
        else:
            changes[name] = _convert_value(name, value, field_types[name])
    return dataclasses.replace(owner, **changes) if changes else owner


def _convert_value(name: str, value: Any, field_type: Any) -> Any:
    """The value as the field's type, where that is a built-in one."""
    is_union = typing.get_origin(field_type) in (typing.Union, types.UnionType)
    allowed = typing.get_args(field_type) if is_union else (field_type,)
    if value == "none" and (field_type is None or type(None) in allowed):  # TOML has no null
        return None
    if isinstance(value, list):
        value = tuple(value)
    if float in allowed and int not in allowed and (type(value) is int or value in ("inf", "-inf")):
        value = float(value)
    if isinstance(value, float) and math.isnan(value):
        raise ValueError(f"the setting {name} must not be NaN")
    built_in = [option for option in allowed if option in (bool, int, float, str, tuple)]
    built_in += [tuple for option in allowed if typing.get_origin(option) is tuple]
    if built_in and type(value) not in (*allowed, *built_in):
        raise ValueError(
            f"the setting {name} must be of type {built_in[0].__name__}, got {value!r}"
        )
    return value
