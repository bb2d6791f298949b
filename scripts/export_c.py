"""The cost of the exported C controller beside the Python one's, and the time of its step.

Both control the simulator, not the model, on the same episodes. It requires gcc.
"""

import ctypes
import dataclasses
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from study import make_learner_parser, write_table

import jaxmarl_gp as mg
from jaxmarl_gp.experiments.config import make_learner, parse_settings

TASKS = ["multi-cart-pole", "two-tank", "servo"]
TRIALS, EPISODE_COUNT, DISTURBED_LEAK = 3, 10, 0.15
COMPILE_COMMAND = ["gcc", "-std=c99", "-O2", "-Wall", "-Wextra", "-pedantic", "-Werror"]
HARNESS = """
#include <time.h>
#include "policy.h"

const int state_size = sizeof(policy_state), action_dim = POLICY_ACTION_DIM;

double measure_step_seconds(const double *obs) {
    policy_state state;
    double action[POLICY_ACTION_DIM];
    const clock_t start = clock();
    policy_reset(&state);
    for (int i = 0; i < 20000; i++) policy_act(&state, obs, action);
    return (double)(clock() - start) / CLOCKS_PER_SEC / 20000;
}
"""


class CompiledPolicy:
    """The policy.c of a directory, compiled and loaded."""

    def __init__(self, directory: Path) -> None:
        (directory / "harness.c").write_text(HARNESS, encoding="utf-8")
        sources = ["-shared", "-fPIC", "policy.c", "harness.c", "-lm", "-o", "policy.so"]
        subprocess.run([*COMPILE_COMMAND, *sources], cwd=directory, check=True)
        self.library = ctypes.CDLL(str(directory.absolute() / "policy.so"))
        self.library.measure_step_seconds.restype = ctypes.c_double

    def make_stepper(self) -> Callable[[Any], tuple[np.ndarray, int]]:
        """For one episode, a function from an observation to the action and the status."""
        sizes = (ctypes.c_int.in_dll(self.library, name) for name in ("state_size", "action_dim"))
        state_size, action_dim = (size.value for size in sizes)
        state = np.zeros(state_size // 8 + 1)
        self.library.policy_reset(state.ctypes)

        def step(obs: Any) -> tuple[np.ndarray, int]:
            obs, action = np.array(obs, float), np.zeros(action_dim)
            return action, self.library.policy_act(state.ctypes, obs.ctypes, action.ctypes)

        return step

    def make_controller(self) -> Callable[[Any], np.ndarray]:
        step = self.make_stepper()
        return lambda obs: step(obs)[0]


def compute_cost(env: Any, simulator: Any, policy: Any) -> tuple[float, float]:
    """Minus the mean return, and the mean absolute tracking error at the last step, if any."""
    cost = error = 0.0
    for episode in range(EPISODE_COUNT):
        obs, controller = simulator.reset(seed=episode)[0], policy.make_controller()
        for _ in range(env.eval_steps):
            previous, (obs, reward, *_) = obs, simulator.step(np.asarray(controller(obs)))
            cost -= reward
        error += abs(obs[env.output_index] - previous[-1]) if env.spec.exogenous else np.nan
    return cost / EPISODE_COUNT, error / EPISODE_COUNT


def measure_seed(name: str, run: mg.Run, seed: int, directory: Path) -> list[dict[str, object]]:
    """A row for each variant of the task."""
    distillation, env = mg.export_c(run, directory, seed=seed), mg.envs.make(name)
    policies, rows = (run.policy(seed), compiled := CompiledPolicy(directory)), []
    obs = np.array(run.transitions(seed).obs[-1])
    microseconds = 1e6 * compiled.library.measure_step_seconds(obs.ctypes)
    variants: dict[str, Any] = {name: env}
    if name == "two-tank":
        variants[f"{name}, disturbed"] = dataclasses.replace(variants[name], leak=DISTURBED_LEAK)
    for variant, env in variants.items():
        simulator = mg.envs.to_gymnasium(env)
        costs, errors = np.transpose([compute_cost(env, simulator, policy) for policy in policies])
        row = {
            "Task": variant,
            "Seed": seed,
            "Cost: Python / C": f"{costs[0]:.4g} / {costs[1]:.4g}",
            "Ratio": f"{costs[1] / costs[0]:.3f}",
            "Ratio on the model": f"{distillation.distilled_cost / distillation.original_cost:.3f}",
            "Final error": f"{errors[0]:.2g} / {errors[1]:.2g}" if env.spec.exogenous else "",
            "µs a step": f"{microseconds:.1f}",
        }
        rows.append(row)
    return rows


def main() -> None:
    parser = make_learner_parser("export", __doc__)
    parser.add_argument("tasks", nargs="*", metavar="TASK", help=f"by default {', '.join(TASKS)}")
    args, rows = parser.parse_args(), []
    for name in args.tasks or TASKS:
        env = mg.envs.make(name)
        settings = ({"reward": "known"} if env.spec.exogenous else {}) | parse_settings(args.set)
        options: Any = {"seeds": args.seeds or 2, "first_seed": args.first_seed, "trials": TRIALS}
        run = mg.train(make_learner(args.learner, settings, env), env, evaluate_after=[], **options)
        for seed in run.seeds:
            rows += measure_seed(name, run, seed, args.out / name / str(seed))
    write_table(args.out / "export.md", f"After {TRIALS} trials.", rows)


if __name__ == "__main__":
    main()
