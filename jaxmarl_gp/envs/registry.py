"""Environments by name."""

import contextlib
import dataclasses
import functools
import importlib
import inspect
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from jaxmarl_gp.envs import plants
from jaxmarl_gp.envs.adapters import import_extra
from jaxmarl_gp.envs.adapters.host_envs import from_gymnasium, from_pettingzoo
from jaxmarl_gp.envs.adapters.jax_envs import from_gymnax, from_jaxmarl
from jaxmarl_gp.envs.adapters.spaces import SPEC_OPTIONS
from jaxmarl_gp.envs.base import Task
from jaxmarl_gp.envs.companions import Changing
from jaxmarl_gp.envs.gridworld import Gridworld
from jaxmarl_gp.envs.linear_system import LinearSystem
from jaxmarl_gp.envs.multi_cart_pole import SECOND_CART, MultiCartPole, MultiCartPoleTeam, Push
from jaxmarl_gp.envs.swing_up import CartPole, DoublePendulum
from jaxmarl_gp.envs.tug import Tug

ADAPTER_OPTIONS = (*SPEC_OPTIONS, "eval_episodes", "team_reward")


def _make_nonstationary_task(over: int) -> MultiCartPole:
    return MultiCartPole(companions=[Changing(SECOND_CART, Push(8.0, sine=6.0), 6, over)])


TASKS: dict[str, Callable[[], Task]] = {
    "multi-cart-pole": MultiCartPole,
    "multi-cart-pole-weak": lambda: MultiCartPole(max_force=5.0, success_from=25),
    "multi-cart-pole-rest": lambda: MultiCartPole(rest=True),
    "multi-cart-pole-team": MultiCartPoleTeam,
    "multi-cart-pole-switch": lambda: _make_nonstationary_task(over=1),
    "multi-cart-pole-drift": lambda: _make_nonstationary_task(over=6),
    "cart-pole": CartPole,
    "double-pendulum": DoublePendulum,
    "tug": Tug,
    "gridworld": Gridworld,
    "linear-system": LinearSystem,
    "two-tank": plants.TwoTank,
    "servo": plants.Servo,
    "motor": plants.Motor,
    "carriage": plants.Carriage,
    "heater": plants.Heater,
    "arm": plants.Arm,
}


def make(name: str, /, **options: Any) -> Task:
    """A built-in task, another library's environment, or the user's own `module:factory`.

    Args:
        name: A key of `TASKS`, `gymnasium:ID`, `gymnax:ID`, `jaxmarl:ID`, `pettingzoo:ID`,
            `pettingzoo:MODULE`, or a factory that returns an environment of any of these kinds.
        **options: The fields of a built-in task. Otherwise `ADAPTER_OPTIONS` go to the adapter,
            and the rest to the library's constructor or the factory.
    """
    if name in TASKS:
        return _apply_options(TASKS[name](), options)
    library, separator, identifier = name.partition(":")
    if not (library and separator and identifier):
        raise ValueError(
            f"unknown environment {name!r}: choose from {', '.join(TASKS)}, gymnasium:ID, "
            "gymnax:ID, jaxmarl:ID, pettingzoo:ID or your own module:factory"
        )
    if library not in LIBRARIES:
        return _call_factory(find_function(name), options)
    adapter_options, options = _split_options(options, ADAPTER_OPTIONS)
    import_extra(library)
    # Constructors report an unknown or mistyped option by a TypeError or an assertion.
    with _convert_errors(name, TypeError, AssertionError):
        return LIBRARIES[library](identifier, options, adapter_options)


def find_function(name: str) -> Callable[..., Any]:
    """The user's `package.module:function`, which may be in the current directory."""
    module, _, function_name = name.partition(":")
    if not (module and function_name):
        raise ValueError(f"expected package.module:function, got {name!r}")
    if (directory := str(Path.cwd())) not in sys.path:  # as it is not for a console script
        sys.path.append(directory)
    function = getattr(importlib.import_module(module), function_name, None)
    if not callable(function):
        raise ValueError(f"module {module} has no function {function_name!r}")
    return function


def _make_gymnasium(identifier: str, options: dict, adapter_options: dict) -> Task:
    gymnasium = import_extra("gymnasium")
    if identifier == "Pendulum-v1":  # its return varies widely with the initial state
        adapter_options = {"eval_episodes": 100} | adapter_options
    make_env = functools.partial(_construct_gymnasium, identifier, **options)
    with _convert_errors(f"gymnasium:{identifier}", gymnasium.error.Error):
        return from_gymnasium(make_env, **adapter_options)


def _construct_gymnasium(identifier: str, /, **options: Any) -> Any:
    # Registration is a side effect of an import, which each worker process must repeat.
    if identifier.startswith("dm_control/"):
        import_extra("shimmy", extra="mujoco")
    return import_extra("gymnasium").make(identifier, **options)


def _make_gymnax(identifier: str, options: dict, adapter_options: dict) -> Task:
    make_env = functools.partial(import_extra("gymnax").make, identifier)
    param_options, options = _split_options(options, _get_field_names(make_env()[1]))
    env, params = make_env(**options)
    return from_gymnax(env, params.replace(**param_options), **adapter_options)


def _make_jaxmarl(identifier: str, options: dict, adapter_options: dict) -> Task:
    return from_jaxmarl(import_extra("jaxmarl").make(identifier, **options), **adapter_options)


def _make_pettingzoo(identifier: str, options: dict, adapter_options: dict) -> Task:
    make_env = functools.partial(_construct_pettingzoo, identifier, **options)
    return from_pettingzoo(make_env, **adapter_options)


def _construct_pettingzoo(identifier: str, /, **options: Any) -> Any:
    if all(part.isidentifier() for part in identifier.split(".")):
        return find_function(f"{identifier}:parallel_env")(**options)
    pettingzoo = import_extra("pettingzoo")
    if identifier.startswith("mpe/"):
        import_extra("mpe2", extra="pettingzoo")
    registry_error = pettingzoo.env_registry.exceptions.PettingZooRegistryError
    with _convert_errors(f"pettingzoo:{identifier}", registry_error):
        return pettingzoo.make("parallel", identifier, **options)


LIBRARIES = {
    "gymnasium": _make_gymnasium,
    "gymnax": _make_gymnax,
    "jaxmarl": _make_jaxmarl,
    "pettingzoo": _make_pettingzoo,
}


def _call_factory(factory: Callable[..., Any], options: dict) -> Task:
    """Options go to the factory if it takes them, and else to the task's fields or the adapter."""
    parameters = inspect.signature(factory).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    names = {*parameters, *(options.keys() - ADAPTER_OPTIONS if takes_any else ())}
    factory_options, options = _split_options(options, names)
    factory = functools.partial(factory, **factory_options)
    if isinstance(result := factory(), Task):
        return _apply_options(result, options)
    env, *params = result if isinstance(result, tuple) else [result]  # gymnax.make returns a pair
    libraries = {cls.__module__.partition(".")[0] for cls in type(env).__mro__}
    if libraries & {"gymnasium", "pettingzoo"}:
        env.close()
        return (from_pettingzoo if "pettingzoo" in libraries else from_gymnasium)(
            factory, **options
        )
    if hasattr(env, "default_params"):  # wrappers forward attributes but share no base class
        return from_gymnax(env, *params, **options)
    if hasattr(env, "step_env"):
        return from_jaxmarl(env, **options)
    raise ValueError(f"the factory must return an environment, got {type(result).__name__}")


def _apply_options(task: Any, options: dict) -> Any:
    names = _get_field_names(task)
    if unknown := options.keys() - names:
        choices = ", ".join(names) or "none"
        raise ValueError(f"unknown setting {min(unknown)!r}: {type(task).__name__} has {choices}")
    return dataclasses.replace(task, **options) if options else task


def _get_field_names(value: Any) -> list[str]:
    fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
    return [field.name for field in fields if field.init]


def _split_options(options: dict, names: Iterable[str]) -> tuple[dict, dict]:
    """The options with these names, and the others."""
    selected = {name: options[name] for name in names if name in options}
    return selected, {name: value for name, value in options.items() if name not in selected}


@contextlib.contextmanager
def _convert_errors(name: str, *error_types: type[Exception]) -> Iterator[None]:
    try:
        yield
    except error_types as error:
        raise ValueError(f"{name}: {error}") from error
