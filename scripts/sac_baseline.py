"""The steps and CPU time that SBX's SAC needs to pass a standard task of suite.py.

It requires the `peers` group. Time includes compilation and excludes evaluation, which uses the
suite's episodes. Settings are SBX's defaults. With --cpt, `cpt` is timed instead, at the suite's
budget. Leave JAX_COMPILATION_CACHE_DIR unset.
"""

import argparse
import dataclasses
import time
from pathlib import Path
from typing import Any

import numpy as np
from study import FIRST_REPORTED_SEED, write_table
from suite import STANDARD_TASKS

import jaxmarl_gp as mg
from jaxmarl_gp.envs.adapters import import_extra


def evaluate_agent(agent: Any, env: Any, episode_count: int) -> float:
    total = 0.0
    for seed in range(episode_count):
        (obs, _), flags = env.reset(seed=seed), [False]
        while not any(flags):
            obs, reward, *flags, _ = env.step(agent.predict(obs, deterministic=True)[0])
            total += reward
    return total / episode_count


def train_sac(name: str, seed: int, interval: int, max_steps: int) -> tuple[float, int, float]:
    """The mean return, steps and CPU seconds at the first evaluation that passes."""
    import sbx

    gymnasium, task = import_extra("gymnasium"), mg.envs.make(f"gymnasium:{name}")
    env, eval_env = (gymnasium.wrappers.FlattenObservation(gymnasium.make(name)) for _ in range(2))
    target, start = STANDARD_TASKS[name][0], time.process_time()
    agent, seconds, score = sbx.SAC("MlpPolicy", env, seed=seed), 0.0, -np.inf
    while agent.num_timesteps < max_steps and not score >= target:
        agent.learn(interval, reset_num_timesteps=False)
        seconds += time.process_time() - start
        score, start = evaluate_agent(agent, eval_env, task.eval_episodes), time.process_time()
    return score, agent.num_timesteps, seconds


def train_cpt(name: str, seed: int) -> tuple[float, int, float]:
    """The same at the suite's budget. The time includes one evaluation episode."""
    task: Any = mg.envs.make(f"gymnasium:{name}")
    env, budget = dataclasses.replace(task, eval_episodes=1), STANDARD_TASKS[name][1]
    options: Any = {"trials": budget, "max_steps": budget, "evaluate_after": []}
    start = time.process_time()
    run = mg.train(mg.CPT(), env, seeds=1, first_seed=seed, **options)
    seconds = time.process_time() - start
    return run.evaluate(env=task).eval_return.item(), budget, seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=STANDARD_TASKS, help="one with continuous actions")
    parser.add_argument("--seed", type=int, default=FIRST_REPORTED_SEED)
    parser.add_argument("--interval", type=int, default=2000, help="steps between evaluations")
    parser.add_argument("--max-steps", type=int, default=200_000)
    parser.add_argument("--cpt", action="store_true", help="time `cpt` in place of SAC")
    parser.add_argument("--out", type=Path, default=Path("results", "sac"))
    args = parser.parse_args()
    # One seed for each process, so that each pays for its own compilation.
    if args.cpt:
        learner, (score, steps, seconds) = "cpt", train_cpt(args.task, args.seed)
    else:
        limits = args.interval, args.max_steps
        learner, (score, steps, seconds) = "sac", train_sac(args.task, args.seed, *limits)
    row = {
        "Seed": args.seed,
        "Passed": "yes" if score >= STANDARD_TASKS[args.task][0] else "no",
        "Mean return": f"{score:.4g}",
        "Steps": f"{steps:,}",
        "CPU s": f"{seconds:.0f}",
    }
    name = f"{learner}-{args.task.replace('/', '-')}-{args.seed}.md"
    write_table(args.out / name, f"`{learner}` on `{args.task}`.", [row])


if __name__ == "__main__":
    main()
