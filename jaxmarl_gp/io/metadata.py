"""The contents of run.json: the settings and the extent of a run."""

import functools
import importlib.metadata
import json
import platform
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jaxmarl_gp.io.atomic_write import read_json, wrap_parse_errors
from jaxmarl_gp.io.migrations.settings import migrate_metadata
from jaxmarl_gp.io.serialization import encode_settings, iterate_nested
from jaxmarl_gp.protocols import Learner
from jaxmarl_gp.types import Spec, validate_integer

FORMAT = 2
MAX_SEEDS, MAX_TRIALS, MAX_STATE_DIM = 10**6, 10**7, 10**6
REQUIRED_KEYS = ("learner", "algorithm_version", "spec", "env", "max_steps", "versions")

Metadata = dict[str, Any]


def build_metadata(
    learner: Learner,
    spec: Spec,
    env: Any,
    seeds: Sequence[int],
    trials: int,
    max_steps: int | None = None,
    **notes: Any,
) -> Metadata:
    """The metadata of a run of consecutive `seeds`. Notes, such as `command`, are informational."""
    metadata = {
        "format": FORMAT,
        **notes,
        "trials": int(trials),
        "max_steps": encode_settings(max_steps),
        "seeds": [int(seeds[0]), int(seeds[-1])],
        "learner": encode_settings(learner),
        "algorithm_version": get_algorithm_version(learner),
        "spec": encode_settings(spec),
        "env": encode_settings(env),
        "versions": [get_library_versions()],
    }
    _validate_sizes(metadata)
    return json.loads(json.dumps(metadata, default=encode_settings))


def read_metadata(file: Path) -> Metadata:
    """The validated metadata in a file, migrated to the current format."""
    metadata = read_json(file)
    with wrap_parse_errors(file):
        stored_format = validate_integer("format", metadata["format"])
    if stored_format > FORMAT:
        raise ValueError(f"{file} has format {stored_format}, above {FORMAT}: upgrade jaxmarl-gp")
    with wrap_parse_errors(file):
        if stored_format == 1:
            metadata = migrate_metadata(metadata)
        if missing := set(REQUIRED_KEYS) - set(metadata):
            raise KeyError(min(missing))
        _validate_sizes(metadata)
    return metadata


def get_algorithm_version(learner: Learner) -> list[int]:
    """The version of the learner, then of each learner inside it."""
    return [part.algorithm_version for part in iterate_nested(learner) if isinstance(part, Learner)]


@functools.cache
def get_library_versions() -> dict[str, str]:
    names = ("jaxmarl-gp", "jax", "jaxlib", "numpy", "optax", "tinygp")
    return {"python": platform.python_version()} | {n: importlib.metadata.version(n) for n in names}


def _validate_sizes(metadata: Metadata) -> None:
    """Reject sizes that would make opening the run exhaust time or memory."""
    first, last = (validate_integer("a seed", seed, 0) for seed in metadata["seeds"])
    if metadata["max_steps"] is not None:
        validate_integer("max_steps", metadata["max_steps"])
    for name, size, minimum, maximum in (
        ("the number of seeds", last - first + 1, 1, MAX_SEEDS),
        ("trials", metadata["trials"], 0, MAX_TRIALS),
        ("state_dim", metadata["spec"]["fields"]["state_dim"], 1, MAX_STATE_DIM),
    ):
        if validate_integer(name, size, minimum) > maximum:
            raise ValueError(f"{name} must be at most {maximum:,}, got {size:,}")
