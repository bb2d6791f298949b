"""Settings (learners, specs and environments) as JSON with stable type tags, and back.

Every field is written, so a stored run does not depend on current defaults. Decoding calls only
the constructors in `TYPE_PATHS`. Any other object is stored by name, and is never imported.
"""

import dataclasses
import functools
import pkgutil
import types
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

SCALAR_TYPES = (type(None), bool, int, float, str)
_TINYGP_TYPES = {
    "tinygp.kernels": "Constant Cosine DotProduct Exp ExpSineSquared ExpSquared L1Distance "
    "L2Distance Matern32 Matern52 Polynomial Product RationalQuadratic Sum",
    "tinygp.transforms": "Cholesky Linear Subspace",
}
# Tags are part of the file format and never change. Their import paths may.
TYPE_PATHS = {
    "spec": "jaxmarl_gp:Spec",
    "tracking-reward": "jaxmarl_gp:TrackingReward",
    "cpt": "jaxmarl_gp:CPT",
    "cpt-paper": "jaxmarl_gp:PaperCPT",
    "dil": "jaxmarl_gp:DIL",
    "identification": "jaxmarl_gp:Identification",
    "lqr": "jaxmarl_gp:LQR",
    "mlpr": "jaxmarl_gp:MLPR",
    "team": "jaxmarl_gp:Team",
    "gp-world-model": "jaxmarl_gp.models:GPWorldModel",
    "lookahead-planner": "jaxmarl_gp.planning:LookaheadPlanner",
    "cart-pole": "jaxmarl_gp.envs:CartPole",
    "changing-companion": "jaxmarl_gp.envs:Changing",
    "double-pendulum": "jaxmarl_gp.envs:DoublePendulum",
    "gridworld": "jaxmarl_gp.envs:Gridworld",
    "multi-cart-pole": "jaxmarl_gp.envs:MultiCartPole",
    "multi-cart-pole-team": "jaxmarl_gp.envs:MultiCartPoleTeam",
    "push-companion": "jaxmarl_gp.envs:Push",
    "seat": "jaxmarl_gp.envs:Seat",
    "tug": "jaxmarl_gp.envs:Tug",
    "arm": "jaxmarl_gp.envs:Arm",
    "carriage": "jaxmarl_gp.envs:Carriage",
    "heater": "jaxmarl_gp.envs:Heater",
    "linear-system": "jaxmarl_gp.envs:LinearSystem",
    "motor": "jaxmarl_gp.envs:Motor",
    "servo": "jaxmarl_gp.envs:Servo",
    "two-tank": "jaxmarl_gp.envs:TwoTank",
} | {
    f"tinygp-{name.lower()}": f"{module}:{name}"
    for module, names in _TINYGP_TYPES.items()
    for name in names.split()
}


class ExternalCodeError(ValueError):
    """A stored value requires the user's own code, which a file may name but never loads."""


def encode_settings(value: Any) -> Any:
    """The value as JSON data."""
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        return {"array": value.tolist()} if value.ndim else encode_settings(value.item())
    if isinstance(value, SCALAR_TYPES):
        return value
    if (tag := find_type_tag(type(value))) or _is_immutable_record(value):
        fields = {name: encode_settings(getattr(value, name)) for name in _get_field_names(value)}
        return ({"type": tag} if tag else {"external": _get_name(value)}) | {"fields": fields}
    if isinstance(value, tuple | list):
        return [encode_settings(item) for item in value]
    if isinstance(value, dict):
        return {"dict": [encode_settings(item) for item in value.items()]}
    if isinstance(value, functools.partial):
        arguments = {"args": value.args, **value.keywords}
        fields = {name: encode_settings(item) for name, item in arguments.items()}
        return {"external": _get_name(value.func), "fields": fields}
    is_reward_method = isinstance(value, types.MethodType) and value.__name__ == "reward"
    if is_reward_method and find_type_tag(type(value.__self__)):
        return {"reward_of": encode_settings(value.__self__)}
    # The attributes of a mutable object change with use, so they do not identify it.
    return {"external": _get_name(value)}


def decode_settings(node: Any, reward: Callable[..., Any] | None = None) -> Any:
    """The value that `encode_settings` encoded. A given `reward` replaces a stored one.

    Raises:
        ExternalCodeError: If the value contains the user's own code.
        ValueError: If a tag or field is unknown, a field is missing, or a constructor rejects it.
    """
    decode = functools.partial(decode_settings, reward=reward)
    match node:
        case {"type": tag, "fields": fields}:
            expected = _get_field_names(cls := resolve_type_tag(tag))
            if names := set(fields) ^ set(expected):
                problem = "lacks the" if min(names) in expected else "has an unknown"
                raise ValueError(f"{tag!r} {problem} field {min(names)!r}")
            given = {"reward": reward} if reward and fields.get("reward") else {}
            return cls(**{k: decode(item) for k, item in fields.items() if k not in given}, **given)
        case {"array": values}:
            return np.array(values)
        case {"dict": items}:
            return dict(map(decode, items))
        case {"reward_of": env}:
            return decode(env).reward
        case {"external": name}:
            raise ExternalCodeError(repr(name))
        case list():
            return tuple(map(decode, node))
        case dict():
            raise ValueError(f"an object with the keys {sorted(node)} is no setting")
    return node


def resolve_type_tag(tag: str) -> Any:
    if tag not in TYPE_PATHS:
        raise ValueError(f"unknown type tag {tag!r}")
    return pkgutil.resolve_name(TYPE_PATHS[tag])


def find_type_tag(cls: type) -> str | None:
    """The tag of exactly this class. A subclass has none."""
    tags = (tag for tag, path in TYPE_PATHS.items() if path.endswith(f":{cls.__name__}"))
    return next((tag for tag in tags if resolve_type_tag(tag) is cls), None)


def find_difference(stored: Any, given: Any, path: str) -> str:
    """A description of the first difference between two encoded values; empty if there is none.

    A learner's external reward function equals any other here: seed files compare their values.
    """
    if stored == given or (stored != stored and given != given):  # NaN equals NaN
        return ""
    is_reward = path.startswith("learner.") and path.endswith(".reward")
    if is_reward and stored and given and any(map(_is_external, (stored, given))):
        return ""
    match stored, given:
        case {"fields": old}, {"fields": new} if {**stored, "fields": 0} == {**given, "fields": 0}:
            found = (find_difference(old.get(k), new.get(k), f"{path}.{k}") for k in old | new)
            return next(filter(None, found), "")
    if isinstance(stored, SCALAR_TYPES) and isinstance(given, SCALAR_TYPES):
        return f"{path} was {stored!r}, not {given!r}"
    return f"{path} differs"


def iterate_nested(value: Any) -> Iterator[Any]:
    """The value, then the dataclasses in its fields, such as a team's member."""
    yield value
    for name in _get_field_names(value):
        if _is_immutable_record(part := getattr(value, name)) and name != "reward":
            yield from iterate_nested(part)


def find_reward(learner: Any) -> Callable[..., Any] | None:
    """The reward function that was given to a learner, or to one inside it."""
    rewards = (getattr(part, "reward", None) for part in iterate_nested(learner))
    return next(filter(callable, rewards), None)


def _is_external(node: Any) -> bool:
    return isinstance(node, dict) and ("external" in node or _is_external(node.get("reward_of")))


def _is_immutable_record(value: Any) -> bool:
    """Whether the value is a frozen dataclass or a named tuple."""
    if parameters := getattr(type(value), "__dataclass_params__", None):
        return parameters.frozen
    return isinstance(value, tuple) and hasattr(value, "_fields")


def _get_field_names(value: Any) -> tuple[str, ...]:
    if dataclasses.is_dataclass(value):
        return tuple(field.name for field in dataclasses.fields(value) if field.init)
    return getattr(value, "_fields", ())


def _get_name(value: Any) -> str:
    named = value if hasattr(value, "__qualname__") else type(value)
    return f"{getattr(named, '__module__', '')}:{named.__qualname__}"
