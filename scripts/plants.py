"""A learner on the six plants, beside LQR on the same rows and a PID tuned on the simulator.

All three are scored on the same episodes. Each figure is the median over seeds of the mean over
episodes. The settled error is relative to the set-point's range, or else to the initial error.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array
from study import make_learner_parser, write_table

import jaxmarl_gp as mg
from jaxmarl_gp.experiments.config import make_learner, parse_settings
from jaxmarl_gp.io.record import Record
from jaxmarl_gp.training.evaluation import count_violations
from jaxmarl_gp.training.record_update import update_record

PLANTS = ["two-tank", "servo", "motor", "carriage", "heater", "arm"]
TRIALS, DISTURBED_LEAK = 3, 0.15
PID_POPULATION, PID_ELITE_COUNT, PID_GENERATIONS, PID_EPISODES = 128, 12, 25, 16

Controller = Callable[[np.ndarray], Any]
make_simulator = functools.cache(mg.envs.to_gymnasium)  # compiles once for each plant


def step_pid(env: Any, parameters: Array, memory: Array, obs: Array) -> tuple[Array, Array]:
    """A PID with a filtered derivative of the measurement, a bias, and conditional integration.

    Args:
        env: The plant.
        parameters: The logarithms of the three gains, the filter's logit, and the bias.
        memory: The integral, the filtered derivative and the previous output (NaN at first).
        obs: The observation.
    """
    (kp, ki, kd), smoothing = jnp.exp(parameters[:3]), jax.nn.sigmoid(parameters[3])
    (integral, derivative, previous), output = memory, obs[env.output_index]
    error = obs[-1] - output
    derivative = smoothing * derivative + (1 - smoothing) * jnp.nan_to_num(output - previous)
    action = parameters[4] + kp * error + integral + ki * error - kd * derivative
    integral += jnp.where((jnp.abs(action) > 1) & (action * error > 0), 0, ki * error)
    return jnp.clip(action, -1, 1)[None], jnp.stack([integral, derivative, output])


def init_pid() -> Array:
    return jnp.array([0, 0, jnp.nan])


def tune_pid(env: Any) -> np.ndarray:
    """The parameters of least mean cost on the simulator, by the cross-entropy method."""

    def compute_cost(parameters: Array, key: Array) -> Array:
        def advance_loop(carry: Any, key: Array) -> tuple[Any, Array]:
            state, obs, memory = carry
            action, memory = step_pid(env, parameters, memory, obs)
            state, obs, reward, _ = env.step(state, action, key)
            return (state, obs, memory), -reward

        keys = jax.random.split(key, 1 + env.eval_steps)
        return jax.lax.scan(advance_loop, (*env.reset(keys[0]), init_pid()), keys[1:])[1].sum()

    keys, rng = jax.random.split(jax.random.key(0), PID_EPISODES), np.random.default_rng(0)
    compute_costs = jax.jit(jax.vmap(lambda p: jax.vmap(compute_cost, (None, 0))(p, keys).mean()))
    best, std = np.array([-1.0, -3, -1, -2, 0]), np.array([2.0, 2, 2, 2, 0.5])
    mean = best
    for _ in range(PID_GENERATIONS):
        population = np.vstack([best, rng.normal(mean, std, (PID_POPULATION - 1, len(mean)))])
        elite = population[np.argsort(compute_costs(population))[:PID_ELITE_COUNT]]
        # The deviation from the previous mean does not collapse while the mean is still moving.
        best, std, mean = elite[0], np.sqrt(((elite - mean) ** 2).mean(0)), elite.mean(0)
    return best


def make_pid_controller(step: Callable[..., Any]) -> Controller:
    memory = init_pid()

    def select_action(obs: np.ndarray) -> Array:
        nonlocal memory
        action, memory = step(memory, obs)
        return action

    return select_action


def evaluate_controller(
    env: Any, make_controller: Callable[[], Controller], seed: int, episode_count: int
) -> dict[str, float]:
    simulator, (low, high) = make_simulator(env), env.setpoint_range
    rows: list[Any] = []
    for episode in range(episode_count):
        obs = simulator.reset(seed=1000 * seed + episode)[0]
        controller = make_controller()
        steps = []
        scale = high - low or abs(obs[-1] - obs[env.output_index])
        for _ in range(env.eval_steps):
            action = np.asarray(controller(obs))
            next_obs, reward, terminated, *_ = simulator.step(action)
            steps.append((obs, action, reward, next_obs, terminated, 1, True))
            obs = next_obs
        columns: Any = map(np.array, zip(*steps, strict=True))
        data = mg.Transitions(*columns)
        error = float(env.compute_settled_error(data)) / scale
        rows.append((-data.reward.sum(), error, count_violations(env.spec, data)))
    return dict(zip(("cost", "settled_error", "violations"), np.mean(rows, 0), strict=True))


def fit_lqr(env: Any, data: mg.Transitions) -> Any:
    """The LQR policy for a learner's transitions."""
    learner = mg.LQR(reward=env.reward)
    record = update_record(learner, env.spec, Record(0, env_steps=len(data.obs), transitions=data))
    return mg.Run(learner, env.spec, {0: record}).policy(0)


def measure_plant(name: str, args: Any) -> list[dict[str, Any]]:
    """A row for each variant of the plant, controller and seed."""
    env: Any = mg.envs.make(name)
    learner = make_learner(args.learner, {"reward": "known"} | parse_settings(args.set), env)
    seed_count, episode_count = args.seeds or (2 if args.quick else 8), 2 if args.quick else 10
    options: Any = {"seeds": seed_count, "first_seed": args.first_seed, "evaluate_after": []}
    run = mg.train(learner, env, trials=TRIALS, **options)
    if len(run.failures):
        print(f"These seeds failed, and count with an infinite cost:\n{run.failures}")
    variants = {name: env}
    if name == "two-tank":
        variants[f"{name}, disturbed"] = dataclasses.replace(env, leak=DISTURBED_LEAK)
    rows = []
    with jax.enable_x64(True):
        pid_step = jax.jit(functools.partial(step_pid, env, jnp.array(tune_pid(env))))
    for seed in run.seeds:
        factories: dict[str, Any] = {"learner": None, "LQR": None}
        training_violations = 0
        if seed not in run.failures.seed.tolist():
            data = run.transitions(seed)
            training_violations = count_violations(env.spec, data)
            factories["learner"] = run.policy(seed).make_controller
            factories["LQR"] = fit_lqr(env, data).make_controller
        factories["PID"] = functools.partial(make_pid_controller, pid_step)
        for variant, variant_env in variants.items():
            for controller, factory in factories.items():
                scores = {"cost": np.inf, "settled_error": np.inf, "violations": np.nan}
                if factory:
                    with jax.enable_x64(True):
                        scores = evaluate_controller(variant_env, factory, seed, episode_count)
                row = {"plant": variant, "controller": controller, "seed": seed}
                rows.append(row | scores | {"training_violations": training_violations})
    return rows


def summarize_plant(name: str, table: pd.DataFrame, learner_name: str) -> dict[str, str]:
    groups = table.groupby("controller", sort=False)
    cost, error = groups.cost.median(), groups.settled_error.median()
    violating_seeds = groups.violations.agg(lambda counts: (counts > 0).sum())
    own = table[table.controller == "learner"]
    order = f"`{learner_name}` / LQR / PID"
    return {
        "Plant": name,
        f"Cost: {order}": " / ".join(f"{value:.4g}" for value in cost),
        "Over the better baseline": f"{cost['learner'] / cost[['LQR', 'PID']].min():.3f}",
        "Settled error": " / ".join(f"{value:.2%}" for value in error),
        "Seeds past a limit in evaluation": " / ".join(f"{count:.0f}" for count in violating_seeds),
        "In training": f"{(own.training_violations > 0).sum()} of {len(own)}",
    }


def main() -> None:
    parser = make_learner_parser("plants", __doc__)
    parser.add_argument("plants", nargs="*", metavar="PLANT", help=f"of: {', '.join(PLANTS)}")
    args = parser.parse_args()
    if unknown := set(args.plants) - set(PLANTS):
        parser.error(f"unknown plant {min(unknown)}: choose from {', '.join(PLANTS)}")
    args.out.mkdir(parents=True, exist_ok=True)
    summaries = []
    for name in args.plants or PLANTS:
        table = pd.DataFrame(measure_plant(name, args))
        table.to_csv(args.out / f"{name}.csv", index=False)
        for variant, rows in table.groupby("plant"):
            summaries.append(summarize_plant(str(variant), rows, args.learner))
            print(*summaries[-1].values(), sep=" | ", flush=True)
    write_table(args.out / "plants.md", f"After {TRIALS} trials.", summaries)


if __name__ == "__main__":
    main()
