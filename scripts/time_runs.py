"""Wall-clock times of commands, actions, `Agent`, rollouts, more seeds, a sweep and a cluster.

For one core, run it under `taskset -c 0`. Leave JAX_COMPILATION_CACHE_DIR unset.
"""

import argparse
import dataclasses
import os
import shutil
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

import jaxmarl_gp as mg
from jaxmarl_gp.buffer import get_capacity
from jaxmarl_gp.experiments.config import make_learner
from jaxmarl_gp.experiments.sweep import describe_sweep
from jaxmarl_gp.training import fingerprint, trial

CHECKOUT = Path(mg.__file__).parents[1]
DISCOUNTS = [0.8, 0.9, 0.95, 0.98]


@dataclasses.dataclass(frozen=True)
class Workload:
    """The run to time, a scratch directory, and an older checkout to compare with."""

    env: str
    learner: str
    trials: int
    scratch: Path
    baseline: Path | None
    precompile: bool

    def train(self, seeds: int, settings: dict[str, float] | None = None, **options: Any) -> Any:
        env = mg.envs.make(self.env)
        learner = make_learner(self.learner, settings or {}, env)
        return mg.train(learner, env, trials=self.trials, seeds=seeds, **options)

    def make_plan(self, seeds: int, settings: dict[str, Any]) -> dict[str, Any]:
        names = {"env": self.env, "learner": self.learner}
        return names | {"trials": self.trials, "seeds": seeds, "set": settings}

    def time_warm_training(self, seeds: int, settings: dict[str, float]) -> float:
        """The time of `mg.train`, after one batch of the same size has compiled it."""
        batch_size = int(describe_sweep(self.make_plan(seeds, settings)).chunk[0])
        self.train(batch_size, settings, chunk=batch_size)
        return time_call(self.train, seeds, settings)


def time_call(function: Callable[..., Any], *arguments: Any, **options: Any) -> float:
    return timeit.timeit(lambda: function(*arguments, **options), number=1)


def time_start(workload: Workload) -> None:
    """`--help`, and the default `train` with an empty compilation cache and with a full one."""
    train = f"train {workload.env} --learner {workload.learner} --out"
    for label, checkout in ("this checkout", CHECKOUT), ("baseline", workload.baseline):
        if checkout is None:
            continue
        for line in "--help", f"{train} cold", f"{train} warm", f"{train} warm-24 --seeds 24":
            result = time_command(line, workload.scratch / label, checkout)
            print(f"{label}, {line}: {result}", flush=True)


def time_commands(workload: Workload) -> None:
    """The other commands, on logs of 1,000 and 10,000 rows and on a trained run, each twice."""
    directory, lines = workload.scratch / "commands", []
    workload.train(2, out=directory / "run")
    for row_count in 1000, 10_000:
        simulate_log(row_count).to_csv(directory / f"{row_count}.csv", index=False)
        lines.append(f"fit {row_count}.csv --state x,v --action u --reward reward --out fit{{}}")
    lines += ["check fit0", "export fit0 --out c{}", "export fit0 --format jax --out jax{}"]
    lines += ["evaluate run", "report run"]
    for index, line in enumerate(lines):
        shutil.rmtree(directory / "cache", ignore_errors=True)
        for offset, label in enumerate(["cold", "warm"]):
            result = time_command(line.format(2 * index + offset), directory, CHECKOUT)
            print(f"{line.format('')}, {label}: {result}", flush=True)


def simulate_log(row_count: int) -> pd.DataFrame:
    """A noisy oscillator with a saturating spring under random forces, at a quadratic cost."""
    rng, x, v, rows = np.random.default_rng(0), 0.0, 0.0, []
    for u in rng.uniform(-1, 1, row_count):
        rows.append({"x": x, "v": v, "u": u, "reward": -(x**2) - 0.1 * u**2})
        x, v = np.array([x + 0.2 * v, 0.9 * v - 0.3 * np.tanh(x) + 0.4 * u]) + rng.normal(
            0, 0.01, 2
        )
    return pd.DataFrame(rows)


def time_command(line: str, directory: Path, checkout: Path) -> str:
    """Run `jaxmarl-gp LINE` from a checkout, with its compilation cache in the directory."""
    directory.mkdir(exist_ok=True)
    variables = {"JAX_COMPILATION_CACHE_DIR": directory / "cache", "PYTHONPATH": checkout}
    variables["XDG_CACHE_HOME"] = directory / "user-cache"
    environment = os.environ | {name: str(path.absolute()) for name, path in variables.items()}
    command = [sys.executable, "-m", "jaxmarl_gp.app.cli", *line.split()]
    options: Any = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    start = time.perf_counter()
    with subprocess.Popen(command, env=environment, cwd=directory, **options) as process:
        output = "".join(process.stdout or ())
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError(f"jaxmarl-gp {line} failed:\n{output}")
    return (
        f"{time.perf_counter() - start:.1f} s, {usage.ru_utime + usage.ru_stime:.1f} CPU s, "
        f"{usage.ru_maxrss * 1024 / 1e9:.2f} GB"
    )


def format_latencies(latencies: list[float]) -> str:
    median, p99 = 1e3 * np.quantile(latencies, [0.5, 0.99])
    return f"median {median:.2f} ms, 99th percentile {p99:.2f} ms"


def time_action(workload: Workload) -> None:
    """One action of a trained policy's controller, from NumPy to NumPy."""
    run = workload.train(1)
    policy, episodes = run.policy(seed=0), run.episodes(seed=0)
    latencies = []
    for observations, valid in zip(episodes.obs, episodes.valid, strict=True):
        controller = policy.make_controller()
        latencies += [time_call(controller, obs) for obs in np.asarray(observations[valid])]
    print(f"one action: {format_latencies(latencies[1:])}")  # the first one compiles


def time_agent(workload: Workload) -> None:
    """`Agent.learn` after each episode of Reacher-v5 up to 1,000 rows, and `Agent.act`."""
    env: Any = mg.envs.make("gymnasium:Reacher-v5")
    start, simulator = time.perf_counter(), env.open()
    agent = mg.Agent(make_learner(workload.learner, {}, env), env.spec)
    print(f"constructor: {time.perf_counter() - start:.1f} s")
    if workload.precompile:
        print(f"precompile: {time_call(agent.precompile, 1000):.1f} s")
    learn_seconds, latencies = [], []
    for episode in range(1000 // env.spec.trial_steps):
        obs = simulator.reset(episode)
        for _ in range(env.spec.trial_steps):
            start = time.perf_counter()
            action = agent.act(obs)
            latencies.append(time.perf_counter() - start)
            next_obs, reward, terminated, truncated = simulator.step(action)
            agent.observe(obs, action, reward, next_obs, terminated, truncated)
            obs = next_obs
        learn_seconds.append(time_call(agent.learn))
    simulator.close()
    first, *later = learn_seconds
    print(
        f"learn: first {first:.1f} s, then median {np.median(later):.2f} s, max {max(later):.2f} s"
    )
    print(f"act, after the first learn: {format_latencies(latencies[env.spec.trial_steps :])}")


def time_rollout(workload: Workload) -> None:
    """`model.rollout` of 490 steps, for a nonlinear system with 9 states and 500 rows."""
    rng = np.random.default_rng(0)
    A, B = rng.normal(size=(9, 9)) / 3, rng.normal(size=(9, 1))

    def step(x: Any, action: Any, key: Any) -> Any:
        x = 0.8 * x + 0.3 * jnp.tanh(A @ x + B @ action) + 0.01 * jax.random.normal(key, (9,))
        return x, -x @ x

    options: Any = {"action_low": -1, "action_high": 1, "trial_steps": 500}
    env = mg.envs.from_functions(lambda key: jax.random.normal(key, (9,)), step, **options)
    run = mg.train(mg.CPT(update_growth=None), env, trials=1, seeds=1, evaluate_after=[])
    model, data = run.model(0), run.transitions(0)
    first, second = (time_call(model.rollout, data.obs[0], data.action[:490]) for _ in range(2))
    print(f"rollout: {first:.2f} s with compilation, {second:.2f} s warm")


def time_seeds(workload: Workload) -> None:
    """8 seeds against 80."""
    few, many = (workload.time_warm_training(count, {}) for count in (8, 80))
    print(f"8 seeds {few:.2f} s, 80 seeds {many:.2f} s: {many / few:.2f} times")


def time_sweep(workload: Workload) -> None:
    """A sweep of 4 settings × 32 seeds against four `mg.train` calls that save nothing."""
    train_seconds = sum(workload.time_warm_training(32, {"discount": value}) for value in DISCOUNTS)
    plan = workload.make_plan(32, {"discount": DISCOUNTS})
    batch_size = int(describe_sweep(plan).chunk[0])
    workload.train(batch_size, {"discount": DISCOUNTS[0]}, chunk=batch_size)
    sweep_seconds = time_call(mg.sweep, plan, workload.scratch / "sweep")
    ratio = sweep_seconds / train_seconds
    print(f"train {train_seconds:.2f} s, sweep {sweep_seconds:.2f} s: {ratio:.2f} times")


def compare_memory(workload: Workload) -> None:
    """The estimate that sizes a GPU's batch, against XLA's analysis of 8 seeds' last trial."""
    env: Any = mg.envs.make(workload.env)
    learner = make_learner(workload.learner, {}, env).specialize(env.spec)
    traced, keys = fingerprint.Workload(env, learner), np.zeros((8, 2), np.uint32)
    size = get_capacity(workload.trials * env.spec.trial_steps)
    update_steps = trial.get_update_steps(learner, env.spec, 0)

    def init(key: Any) -> Any:
        return trial.init_state(traced.task, fingerprint.to_arrays(learner), key, size)

    def advance(key: Any, index: Any, state: Any) -> Any:
        request = trial.TrialRequest(key, index, update_steps, True)
        return trial.advance_seed(traced.task, fingerprint.to_arrays(learner), request, state)

    # Not `make_train`, whose `vmap` is a loop on a CPU and so holds one seed's temporaries.
    with traced.scope():
        arguments = keys, np.full(len(keys), workload.trials), jax.eval_shape(jax.vmap(init), keys)
        lowered: Any = jax.jit(jax.vmap(advance)).lower(*arguments)
        usage = lowered.compile({"xla_backend_optimization_level": 0}).memory_analysis()
    sizes = usage.argument_size_in_bytes, usage.temp_size_in_bytes, usage.output_size_in_bytes
    analyzed = sum(sizes) / 1e6
    estimated = describe_sweep(workload.make_plan(len(keys), {}), len(keys)).MB_a_chunk[0]
    print(f"estimate {estimated:.0f} MB, XLA {analyzed:.0f} MB: {estimated / analyzed:.2f} times")


def time_cluster(workload: Workload) -> None:
    """32 seeds on two Dask workers, each pinned to one core, and then on one."""
    import distributed

    local = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    options = {"host": "127.0.0.1", "threads_per_worker": 1, "scheduler_kwargs": local}
    with (
        distributed.LocalCluster(n_workers=2, **options) as workers,
        workers.get_client() as client,
    ):
        for address, core in zip(client.nthreads(), os.sched_getaffinity(0), strict=False):
            client.run(_pin_to_core, core, workers=[address])
        remote = {"scheduler": workers.scheduler_address, "chunk": 1}
        workload.train(8, **remote)
        two = time_call(workload.train, 32, **remote)
        client.retire_workers(n=1, close_workers=True)
        one = time_call(workload.train, 32, **remote)
    print(f"one worker {one:.2f} s, two {two:.2f} s: {one / two:.2f} times as fast")


def _pin_to_core(core: int) -> None:
    for thread in Path("/proc/self/task").iterdir():
        os.sched_setaffinity(int(thread.name), {core})


def main() -> None:
    functions = [time_start, time_commands, time_action, time_agent, time_rollout]
    functions += [time_seeds, time_sweep, time_cluster]
    parts = {function.__name__.removeprefix("time_"): function for function in functions}
    parts["memory"] = compare_memory
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--env", default="multi-cart-pole")
    parser.add_argument("--learner", default="cpt")
    parser.add_argument("--trials", type=int, default=5, help="except for start, agent and rollout")
    parser.add_argument("--baseline", type=Path, help="a checkout of an older commit, for start")
    parser.add_argument("--precompile", action="store_true", help="call it first, for agent")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for name in options.parts:
            run = options.env, options.learner, options.trials
            parts[name](Workload(*run, Path(scratch), options.baseline, options.precompile))


if __name__ == "__main__":
    main()
