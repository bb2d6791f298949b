"""Format-1 metadata in the current format."""

import contextlib
import dataclasses
from typing import Any

from jaxmarl_gp.io.serialization import (
    ExternalCodeError,
    decode_settings,
    encode_settings,
    resolve_type_tag,
)

TYPE_TAGS = {
    "jaxmarl_gp.problem:Spec": "spec",
    "jaxmarl_gp.learners.cpt:CPT": "cpt",
    "jaxmarl_gp.learners.cpt_paper:PaperCPT": "cpt-paper",
    "jaxmarl_gp.learners.dil:DIL": "dil",
    "jaxmarl_gp.learners.mlpr:MLPR": "mlpr",
    "jaxmarl_gp.learners.team:Team": "team",
    "jaxmarl_gp.envs.companions:Changing": "changing-companion",
    "jaxmarl_gp.envs.gridworld:Gridworld": "gridworld",
    "jaxmarl_gp.envs.multi_cart_pole:MultiCartPole": "multi-cart-pole",
    "jaxmarl_gp.envs.multi_cart_pole:MultiCartPoleTeam": "multi-cart-pole-team",
    "jaxmarl_gp.envs.multi_cart_pole:Push": "push-companion",
    "jaxmarl_gp.envs.seat:Seat": "seat",
    "jaxmarl_gp.envs.swing_up:CartPole": "cart-pole",
    "jaxmarl_gp.envs.swing_up:DoublePendulum": "double-pendulum",
    "jaxmarl_gp.envs.tug:Tug": "tug",
}
RENAMED_FIELDS = {"spec": {"settable": "supports_set_state"}}
MAX_VALUES = {"cpt": {"support": 1024, "samples": 8192}}  # format 1 had no upper limits


def migrate_metadata(metadata: dict[str, Any]) -> dict[str, Any]:
    """Format-1 metadata in format 2. `removed_settings` keeps the values that no longer apply."""
    removed: dict[str, Any] = {}
    parts = {p: _migrate_settings(metadata[p], p, removed) for p in ("learner", "spec", "env")}
    if parts["env"] is not None:
        with contextlib.suppress(ExternalCodeError):  # built-in tasks now describe their companions
            parts["spec"] = encode_settings(decode_settings(parts["env"]).spec)
    version = [1, 1] if parts["learner"].get("type") == "team" else [1]
    added = {"algorithm_version": version, "max_steps": None, "removed_settings": removed}
    return {key: value for key, value in metadata.items() if key != "your code"} | parts | added


def _migrate_settings(node: Any, path: str, removed: dict[str, Any]) -> Any:
    match node:
        case {"class": name, "fields": stored}:
            renamed = RENAMED_FIELDS.get(tag := TYPE_TAGS.get(name, ""), {})
            fields = {
                renamed.get(key, key): _migrate_settings(item, f"{path}.{key}", removed)
                for key, item in stored.items()
            }
            if not tag:
                return {"external": name, "fields": fields}
            for key, maximum in MAX_VALUES.get(tag, {}).items():
                if fields[key] > maximum:
                    removed[f"{path}.{key}"], fields[key] = fields[key], maximum
            current = {
                field.name: fields.pop(field.name) if field.name in fields else _get_default(field)
                for field in dataclasses.fields(resolve_type_tag(tag))
                if field.init
            }
            removed |= {f"{path}.{key}": item for key, item in fields.items()}
            return {"type": tag, "fields": current}
        case {"values": values}:
            return {"array": values}
        case {"list": items} | [*items]:
            return [_migrate_settings(item, path, removed) for item in items]
        case {"dict": items} | {"reward_of": items}:
            return dict.fromkeys(node, _migrate_settings(items, path, removed))
        case {"foreign": name}:
            return {"external": name}
    return node


def _get_default(field: dataclasses.Field) -> Any:
    if field.default_factory is not dataclasses.MISSING:
        return encode_settings(field.default_factory())
    if field.default is dataclasses.MISSING:
        raise KeyError(field.name)
    return encode_settings(field.default)
