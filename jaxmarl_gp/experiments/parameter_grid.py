"""From names and settings to jobs: one for the command line, or a grid of them for a sweep."""

import hashlib
import itertools
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from jaxmarl_gp.envs.base import Task
from jaxmarl_gp.experiments.config import get_env_options, make_env, make_learner
from jaxmarl_gp.training.batch_runner import Schedule
from jaxmarl_gp.training.run_config import Job

MAX_RUNS = 10_000
DEFAULTS: dict[str, Any] = {
    "name": "",
    "env": "multi-cart-pole",
    "learner": "cpt",
    "trials": 5,
    "seeds": 8,
    "first_seed": 0,
    "max_steps": None,
    "evaluate_every": 1,
    "set": {},
}


def make_job(request: Mapping[str, Any], envs: dict[str, Task] | None = None) -> Job:
    """A validated job, without a directory, from a value for each key of `DEFAULTS`.

    `envs` caches the environments, since only jobs that share one share their programs.
    """
    for key in ("name", "env", "learner"):
        if not isinstance(request[key], str):
            raise ValueError(f"{key} must be a string, got {request[key]!r}")
    schedule = Schedule(request["trials"], request["max_steps"], None, request["evaluate_every"])
    env_name, learner_name, settings = request["env"], request["learner"], request["set"]
    envs, env_key = {} if envs is None else envs, repr((env_name, get_env_options(settings)))
    if env_key not in envs:
        envs[env_key] = make_env(env_name, settings)
    learner = make_learner(learner_name, settings, envs[env_key])
    notes = {"name": request["name"], "env_name": env_name, "learner_name": learner_name}
    seeds = request["seeds"], request["first_seed"]
    return Job(learner, envs[env_key], schedule, *seeds, notes=notes | {"settings": settings})


def get_directory_name(job: Job, grid: str = "") -> str:
    """A name that is safe on any file system, and the same for the same request."""
    names = f"{job.notes['env_name']}-{job.notes['learner_name']}"
    safe = re.sub(r"[^A-Za-z0-9]+", "-", names)[:60]
    if safe == names and not (job.notes["settings"] or grid):
        return safe
    request = json.dumps([names, job.notes["settings"], grid], sort_keys=True)
    return f"{safe}-{hashlib.sha256(repr(request).encode()).hexdigest()[:10]}"


def expand_grids(plan: Mapping[str, Any]) -> list[Job]:
    """A validated job for each point of each grid, under a name that no other has."""
    if not plan:
        raise ValueError("the sweep is empty: name at least an env, a learner or a setting")
    shared = {key: value for key, value in plan.items() if key != "grid"}
    grids = plan.get("grid", [{}])
    if not (grids and isinstance(grids, list) and all(isinstance(g, Mapping) for g in grids)):
        raise ValueError("each grid must be a table under [[grid]]")
    points = (request for grid in grids for request in _expand_grid(shared, grid))
    if len(requests := list(itertools.islice(points, MAX_RUNS + 1))) > MAX_RUNS:
        raise ValueError(f"a sweep holds at most {MAX_RUNS:,} runs: split it")
    jobs: dict[str, Job] = {}
    envs: dict[str, Task] = {}
    for name, request in zip(_make_run_names(requests), requests, strict=True):
        if name in jobs:
            raise ValueError(f"two runs are both {name!r}: give a grid a name, or drop a repeat")
        try:
            jobs[name] = make_job(request, envs)
        except ValueError as error:
            raise ValueError(f"in the run {name!r}: {error}") from error
        jobs[name].notes |= {"name": name, "grid": request["name"]}
    return list(jobs.values())


def _expand_grid(shared: Mapping[str, Any], grid: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    request = {**DEFAULTS, **shared, **grid}
    if unknown := set(request) - set(DEFAULTS):
        raise ValueError(
            f"unknown key {min(unknown)!r}: a sweep has {', '.join(DEFAULTS)} and grid, "
            "and settings go under [set]"
        )
    settings = _flatten_table(shared.get("set", {})) | _flatten_table(grid.get("set", {}))
    axes = [("env", request["env"]), ("learner", request["learner"]), *settings.items()]
    for key, values in axes:
        if values == []:
            raise ValueError(f"the list for {key} is empty")
    lists = [values if isinstance(values, list) else [values] for _, values in axes]
    for env, learner, *values in itertools.product(*lists):
        selected = dict(zip(settings, values, strict=True))
        yield request | {"env": env, "learner": learner, "set": selected}


def _flatten_table(table: Any, prefix: str = "") -> dict[str, Any]:
    """TOML reads `env.carts` as a table in a table."""
    if not isinstance(table, Mapping):
        raise ValueError(f"set must be a table of settings, got {table!r}")
    flat: dict[str, Any] = {}
    for key, value in table.items():
        inner = isinstance(value, Mapping)
        flat |= _flatten_table(value, f"{prefix}{key}.") if inner else {prefix + key: value}
    return flat


def _make_run_names(requests: list[dict[str, Any]]) -> Iterator[str]:
    """The given name or else the learner's, then whatever differs among runs of that name."""
    titles = [str(request["name"] or request["learner"]) for request in requests]
    words = [
        [str(request["learner"]), str(request["env"])]
        + [f"{key}={value}" for key, value in request["set"].items()]
        for request in requests
    ]
    common: dict[str, set[str]] = {}
    for title, own in zip(titles, words, strict=True):
        common.setdefault(title, {*own}).intersection_update(own)
    for title, own in zip(titles, words, strict=True):
        yield " ".join([title, *(word for word in own if word not in common[title])])
