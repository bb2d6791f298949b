"""Runs that every later version must open. `python -m tests.stored_runs NAME...` adds some."""

import json
import sys
from pathlib import Path

import jax
import numpy as np

import jaxmarl_gp as mg
from jaxmarl_gp.io.atomic_write import LOCK_FILE
from jaxmarl_gp.io.metadata import FORMAT
from jaxmarl_gp.protocols import ModelBased

ROOT = Path(__file__).with_name("stored")
ANSWERS_FILE = "answers.json"
RUNS = {"cpt": ("multi-cart-pole", 2), "mlpr": ("gridworld", 4)}  # by learner: task and trials


def sum_transitions(data):
    return [np.sum(column, dtype=float) for column in jax.tree.leaves(data)]


def compute_answers(run):
    """The actions and predictions of the run's first seed at some of its own states."""
    seed = run.seeds[0]
    data = run.transitions(seed)
    obs, action = data.obs[::8], data.action[::8]
    answers = {"obs": obs, "action": action, "transition_sums": sum_transitions(data)}
    answers["actions"] = [run.policy(seed).make_controller()(row) for row in obs]
    if isinstance(run.learner, ModelBased):
        answers["mean"], answers["variance"] = run.model(seed).predict(obs, action)
    return {name: np.asarray(values).tolist() for name, values in answers.items()}


def main():
    for name in sys.argv[1:] or RUNS:
        (env, trials), directory = RUNS[name], ROOT / f"format-{FORMAT}" / name
        learner = mg.learners.LEARNERS[name]()
        if directory.exists():
            directory = directory.with_name(f"{name}-version-{learner.algorithm_version}")
        run = mg.train(learner, mg.envs.make(env), trials=trials, seeds=1, first_seed=1000)
        run.save(directory)  # raises if the fixture exists: a stored run is never rewritten
        (directory / ANSWERS_FILE).write_text(json.dumps(compute_answers(run)))
        (directory / LOCK_FILE).unlink(missing_ok=True)


if __name__ == "__main__":
    main()
