"""Measure `fit` on CSV logs.

`policy` counts the logs of 10 random multi-cart-pole trials whose fitted policy solves the task.
`large` fits 100,000 rows in a subprocess, and compares its held-out error with an exact GP's on
2,000 of them. `routes` replays a training run through an `Agent` and a CSV file, and compares the
policies. `pid` fits 120 rows logged under a tuned PID on two-tank, and compares the costs.
"""

import argparse
import functools
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pandas as pd
import plants
from study import FIRST_REPORTED_SEED

import jaxmarl_gp as mg
from jaxmarl_gp.types import Transitions, wrap_angle

ENV = mg.envs.MultiCartPole()
STATE = ["angle", "angular_velocity", "x1", "v1", "x2", "v2", "x3", "v3"]
# With the bounds given, all logs have one spec and share their compiles.
BOUNDS: dict[str, Any] = {"action_low": -10, "action_high": 10}
OPTIONS: dict[str, Any] = {"state": STATE, "angles": "angle", **BOUNDS}
PID_TRIALS, PID_EPISODES, PID_TOLERANCE = 3, 10, 1.1


@jax.jit
@jax.vmap
def _run_random_trial(key: jax.Array) -> tuple[jax.Array, ...]:
    def take_step(carry: Any, key: jax.Array) -> tuple[Any, Any]:
        (state, obs), (action_key, step_key) = carry, jax.random.split(key)
        action = ENV.spec.sample_action(action_key)
        state, next_obs, reward, terminated = ENV.step(state, action, step_key)
        return (state, next_obs), (obs, action, reward, next_obs, terminated)

    keys = jax.random.split(key, 1 + ENV.spec.trial_steps)
    return jax.lax.scan(take_step, ENV.reset(keys[0]), keys[1:])[1]


def run_random_trials(seed: int, trials: int) -> Transitions:
    """Consecutive trials with independent uniform forces."""
    with jax.enable_x64(True):
        columns = _run_random_trial(jax.random.split(jax.random.key(seed), trials))
    trial = np.repeat(np.arange(1, trials + 1), ENV.spec.trial_steps)
    fields: Any = [*map(np.concatenate, jax.device_get(columns)), trial, trial > 0]
    return Transitions(*fields)


def write_log(data: Transitions, path: Path) -> None:
    """As a logger would: no next-state columns, so each trial's last step is lost."""
    episode = np.arange(len(data.reward)) // ENV.spec.trial_steps
    table = pd.DataFrame(data.obs, columns=STATE)
    table.assign(action=data.action, reward=data.reward, episode=episode).to_csv(path, index=False)


def measure_policies(directory: Path, seeds: range, trials: int) -> None:
    scores = []
    for seed in seeds:
        write_log(run_random_trials(seed, trials), directory / "log.csv")
        run = mg.fit(directory / "log.csv", validate=False, **OPTIONS)
        scores.append(run.evaluate(env=ENV))
    table = pd.concat(scores)
    print(f"solved {table.solved.sum():.0f} of {len(table)} logs")
    print(f"median return {table.eval_return.median():.2f}")


def measure_routes(directory: Path, seed: int, trials: int) -> None:
    learner = mg.CPT(update_growth=None)
    trained = mg.train(learner, ENV, trials=trials, seeds=1, first_seed=seed, evaluate_after=[])
    data, agent = trained.transitions(seed), mg.Agent(learner, ENV.spec, seed)
    for row in zip(data.obs, data.action, data.reward, data.next_obs, strict=True):
        agent.observe(*row)
    agent.learn()

    write_log(data, path := directory / "log.csv")
    last_states = pd.DataFrame(data.next_obs, columns=STATE).groupby(data.trial - 1).last()
    last_states.assign(action=None, reward=None, episode=last_states.index).to_csv(
        path, mode="a", header=False, index=False
    )
    fitted = mg.fit(path, learner=learner, seed=seed, validate=False, **OPTIONS)

    states = run_random_trials(seed, 40).obs
    for name, run in ("Agent", agent.run()), ("CSV", fitted):
        difference = np.abs(run.policy(seed)(states) - trained.policy(seed)(states)).max()
        print(f"{name} and simulator: at most {difference:.3g} N apart on {len(states):,} states")


def measure_large(directory: Path, seed: int, rows: int, exact_rows: int) -> None:
    data = run_random_trials(seed, rows // ENV.spec.trial_steps)
    test = run_random_trials(seed + 1, 200)
    write_log(data, directory / "log.csv")
    command = [sys.executable, "-m", "jaxmarl_gp.app.cli", "fit", str(directory / "log.csv")]
    command += ["--state", ",".join(STATE), "--action", "action", "--reward", "reward"]
    start = time.perf_counter()
    # Exit status 1 means that the log does not support the policy, and the model is still saved.
    subprocess.run([*command, "--angles", "angle", "--out", str(directory / "run")], check=False)
    seconds, peak = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN)
    gigabytes = peak.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9
    print(f"{rows:,} rows: {seconds:.1f} s, {gigabytes:.2f} GB")

    def get_inputs(steps: Transitions) -> np.ndarray:
        angle = steps.obs[:, 0]
        return np.column_stack([np.sin(angle), np.cos(angle), steps.obs[:, 1:], steps.action])

    def get_change(start: Any, end: Any) -> np.ndarray:
        with jax.enable_x64(True):
            return np.column_stack([wrap_angle((end - start)[:, 0]), (end - start)[:, 1:]])

    subset = np.random.default_rng(seed).choice(len(data.reward), exact_rows, replace=False)
    targets = get_change(data.obs, data.next_obs)[subset].T
    exact = [
        mg.gp.fit(get_inputs(data)[subset], y, exact_limit=exact_rows).predict(get_inputs(test))[0]
        for y in targets
    ]
    with jax.enable_x64(True):
        noise_free = np.asarray(ENV.successor(test.obs, test.action))
    predictions = {
        "fit": mg.load(directory / "run").model(0).predict(test.obs, test.action)[0],
        f"exact on {exact_rows:,}": test.obs + np.column_stack(exact),
    }
    for name, truth in ("logged", test.next_obs), ("noise-free", noise_free):
        errors = {k: np.sqrt(np.mean(get_change(v, truth) ** 2, 0)) for k, v in predictions.items()}
        print(f"RMSE against the {name} successor, on {len(truth):,} fresh steps")
        print(pd.DataFrame(errors, index=STATE).T.to_string(float_format="{:.3g}".format))


def write_pid_log(env: Any, make_controller: Any, seed: int, path: Path) -> None:
    simulator, rows = plants.make_simulator(env), []
    for episode in range(PID_TRIALS):
        # These seeds follow those of the evaluation episodes.
        obs = simulator.reset(seed=1000 * seed + PID_EPISODES + episode)[0]
        controller = make_controller()
        for _ in range(env.spec.trial_steps):
            action = np.asarray(controller(obs))
            rows.append((episode, *obs, *action))
            obs = simulator.step(action)[0]
    pd.DataFrame(rows, columns=["episode", "h1", "h2", "setpoint", "u"]).to_csv(path, index=False)


def measure_pid(directory: Path, seeds: range) -> None:
    env: Any = mg.envs.make("two-tank")
    options: Any = {"state": "h1,h2", "action": "u", "action_low": -1, "action_high": 1}
    options |= {"track": {"h2": "setpoint"}, "state_high": env.spec.state_high, "validate": False}
    path, rows = directory / "log.csv", []
    with jax.enable_x64(True):
        step = jax.jit(
            functools.partial(plants.step_pid, env, jax.numpy.array(plants.tune_pid(env)))
        )
        make_pid = functools.partial(plants.make_pid_controller, step)
        for seed in seeds:
            write_pid_log(env, make_pid, seed, path)
            run = mg.fit(path, trial_steps=env.spec.trial_steps, **options)
            cost, pid_cost = (
                plants.evaluate_controller(env, factory, seed, PID_EPISODES)["cost"]
                for factory in (run.policy(0).make_controller, make_pid)
            )
            rows.append((seed, cost, pid_cost, cost / pid_cost, run.results.status[0]))
    table = pd.DataFrame(rows, columns=["seed", "cost", "pid_cost", "ratio", "status"])
    print(table.to_string(index=False, float_format="{:.4g}".format))
    count = (table.ratio <= PID_TOLERANCE).sum()
    print(f"{count} of {len(table)} logs give at most {PID_TOLERANCE} times the PID's cost")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=["policy", "routes", "large", "pid"])
    parser.add_argument("--logs", type=int, help="by default 50 for policy, and 8 for pid")
    parser.add_argument("--trials", type=int, default=10, help="in each multi-cart-pole log")
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--exact-rows", type=int, default=2000)
    parser.add_argument("--first-seed", type=int, default=FIRST_REPORTED_SEED)
    args = parser.parse_args()
    for part in args.parts:
        log_count = args.logs or (8 if part == "pid" else 50)
        seeds = range(args.first_seed, args.first_seed + log_count)
        with tempfile.TemporaryDirectory() as directory:
            if part == "policy":
                measure_policies(Path(directory), seeds, args.trials)
            elif part == "routes":
                measure_routes(Path(directory), args.first_seed, args.trials)
            elif part == "pid":
                measure_pid(Path(directory), seeds)
            else:
                measure_large(Path(directory), args.first_seed, args.rows, args.exact_rows)


if __name__ == "__main__":
    main()
