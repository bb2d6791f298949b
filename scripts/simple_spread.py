"""Learn `simple_spread`, and compare with a random and a scripted policy.

Agent 0 learns beside scripted companions, or with --team all agents learn. The score is the
fraction of the gap from the random to the scripted policy that is closed. PettingZoo's default
task is `pettingzoo --team --agents 3 --local-ratio 0.5`.
"""

import functools
import math
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from study import get_trial_results, make_learner_parser, write_table

import jaxmarl_gp as mg
from jaxmarl_gp.experiments.config import make_learner, parse_settings

MOVES = np.array([[0, 0], [-1, 0], [1, 0], [0, -1], [0, 1]])
# The optimum of a grid search: the script extrapolates an agent's position by LOOKAHEAD_SECONDS,
# and assumes that a move displaces it by MOVE_DISPLACEMENT.
LOOKAHEAD_SECONDS, MOVE_DISPLACEMENT = 0.2, 0.05


def split_observation(obs: Array) -> tuple[Array, Array]:
    """The velocities (agent, 2), and the landmarks relative to the agents (agent, landmark, 2)."""
    count = math.isqrt(len(obs) // 6)  # each agent observes 6 values per agent
    rows = obs.reshape(count, -1)
    return rows[:, :2], rows[:, 4 : 4 + 2 * count].reshape(count, count, 2)


@jax.jit
def select_scripted_actions(obs: Array) -> Array:
    """All agents' moves: assign the landmarks by minimum total distance, and stop on them."""
    velocities, offsets = split_observation(obs)
    errors = offsets - LOOKAHEAD_SECONDS * velocities[:, None]
    agents, landmarks = optax.assignment.hungarian_algorithm(jnp.linalg.norm(errors, axis=-1))
    assigned = errors[agents, landmarks][agents.argsort()]
    return jnp.linalg.norm(assigned[:, None] - MOVE_DISPLACEMENT * MOVES, axis=-1).argmin(1)


def compute_reward(obs: Array, action: Array, next_obs: Array) -> Array:
    """Minus each landmark's distance from the nearest agent: the reward if local_ratio=0."""
    return -jnp.linalg.norm(split_observation(next_obs)[1], axis=-1).min(0).sum()


def select_companion_action(agent: int, obs: Array, key: Array) -> Array:
    return select_scripted_actions(obs)[agent]


def make_env(library: str, agent_count: int = 2, local_ratio: float = 0, team: bool = False) -> Any:
    """The team task with one landmark per agent, or agent 0's beside scripted companions."""
    name, sizes = {
        "jaxmarl": ("jaxmarl:MPE_simple_spread_v3", ["num_agents", "num_landmarks"]),
        "pettingzoo": ("pettingzoo:mpe/simple_spread-v4", ["N"]),
    }[library]
    env = mg.envs.make(name, local_ratio=float(local_ratio), **dict.fromkeys(sizes, agent_count))
    companions = [
        jax.jit(functools.partial(select_companion_action, agent))
        for agent in range(1, agent_count)
    ]
    return env if team else mg.envs.Seat(env, companions)


def compute_mean_return(env: Any, act: Callable[[np.ndarray], Any], repeats: int) -> float:
    """On the host, the episodes repeat the initial states of evaluation."""
    is_host = isinstance(env, mg.envs.HostEnvironment)
    simulator = env.open() if is_host else mg.envs.to_gymnasium(env)
    episode_count, total = repeats * env.eval_episodes, 0.0
    for episode in range(episode_count):
        seed = episode % env.eval_episodes
        obs = simulator.reset(seed) if is_host else simulator.reset(seed=episode)[0]
        for _ in range(env.eval_steps):
            obs, reward, *_ = simulator.step(act(obs))
            total += reward
    simulator.close()
    return total / episode_count


def measure_baselines(env: Any, repeats: int) -> tuple[float, float]:
    """The mean returns if the learning agents act randomly, and if they follow the script."""
    spec, rng = env.spec, np.random.default_rng(0)

    def select_random(obs: np.ndarray) -> np.ndarray:
        return rng.integers(len(MOVES), size=spec.action_dim)

    def select_scripted(obs: np.ndarray) -> np.ndarray:
        return np.asarray(select_scripted_actions(obs))[: spec.action_dim]

    random_return = compute_mean_return(env, select_random, repeats)
    return random_return, compute_mean_return(env, select_scripted, repeats)


def main() -> None:
    parser = make_learner_parser("simple-spread", __doc__)
    parser.add_argument("library", choices=["jaxmarl", "pettingzoo"])
    parser.add_argument("--agents", type=int, default=2)
    parser.add_argument("--local-ratio", type=float, default=0.0, help="the weight of collisions")
    parser.add_argument("--team", action="store_true", help="all agents learn")
    parser.add_argument("--observe-actions", action="store_true", help="of the other agents")
    parser.add_argument("--known-reward", action="store_true", help="give the learner the reward")
    parser.add_argument("--trials", type=int, default=20, help="0 measures only the baselines")
    parser.add_argument("--evaluate-every", type=int, help="trials; by default only the last")
    parser.add_argument("--repeats", type=int, default=50, help="of 20 episodes, for a baseline")
    args = parser.parse_args()
    if args.known_reward and args.local_ratio:
        parser.error("--known-reward requires --local-ratio 0")

    env = make_env(args.library, args.agents, args.local_ratio, args.team)
    random_return, scripted_return = measure_baselines(env, 1 if args.quick else args.repeats)
    caption = f"Random policy: {random_return:.2f}. Scripted policy: {scripted_return:.2f}."
    print(caption, flush=True)
    if not args.trials:
        return
    settings = parse_settings(args.set)
    if args.observe_actions:
        settings["observe_actions"] = True
    if args.known_reward:
        settings["reward"] = "simple_spread:compute_reward"
    interval, start = args.evaluate_every or args.trials, time.process_time()
    evaluated_trials = [*range(interval, args.trials, interval), args.trials]
    run = mg.train(
        make_learner(args.learner, settings, env),
        env,
        trials=args.trials,
        seeds=args.seeds or (2 if args.quick else 8),
        first_seed=args.first_seed,
        evaluate_after=evaluated_trials,
        progress=True,
    )
    seconds = (time.process_time() - start) / len(run.seeds)
    returns = " ".join(f"{value:.2f}" for value in get_trial_results(run).eval_return)
    caption += f" CPU time per seed: {seconds:.0f} s. Last returns: {returns}."
    table = run.summary().loc[evaluated_trials, ["seeds", "failed", "median_return"]]
    table["gap_closed"] = (table.median_return - random_return) / (scripted_return - random_return)
    rows = table.round(2).reset_index().to_dict("records")
    write_table(args.out / f"{args.library}.md", caption, rows)


if __name__ == "__main__":
    main()
