import collections
import dataclasses
import threading
import types

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

import jaxmarl_gp as mg
from jaxmarl_gp.buffer import get_capacity
from jaxmarl_gp.io import host_resources
from jaxmarl_gp.protocols import Learner
from jaxmarl_gp.training import resources
from jaxmarl_gp.training.batch_runner import Schedule
from jaxmarl_gp.training.prng import derive_reset_seed
from jaxmarl_gp.training.run_config import Job
from jaxmarl_gp.training.seed_batch import split_into_batches
from tests.processes import get_exit_status
from tests.tiny import (
    BrokenLearner,
    HostLine,
    LeastSquaresLearner,
    Line,
    RecursiveLeastSquaresLearner,
)


def select_seeds(results, seeds):
    return results[results.seed.isin(seeds)].reset_index(drop=True)


def test_a_run_holds_what_least_squares_gives_on_its_transitions():
    run = mg.train(LeastSquaresLearner(), Line(), trials=3, seeds=2, first_seed=1000)
    assert run.results[["seed", "trial", "env_steps"]].values.tolist() == [
        [seed, trial, 6 * trial] for seed in (1000, 1001) for trial in (1, 2, 3)
    ]
    for seed in run.seeds:
        data = run.transitions(seed)
        np.testing.assert_allclose(data.next_obs, data.obs + 2 * data.action)
        push = 2 * np.sum(data.action**2) / (np.sum(data.action**2) + 0.1)
        assert run.policy(seed=seed)([0.5]) == pytest.approx(-0.5 / push, rel=1e-12)
        assert run.model(seed=seed).predict(np.ones(1), 1.0)[0] == pytest.approx(1 + push)
    with pytest.raises(ValueError, match="no seed 0: this run has 1000 to 1001"):
        run.policy(seed=0)


def test_a_policy_takes_any_leading_axes_and_rejects_other_input():
    policy = mg.train(LeastSquaresLearner(), Line(), trials=1, seeds=1).policy(seed=0)
    obs = np.linspace(-1, 1, 258).reshape(2, 129, 1)
    np.testing.assert_allclose(policy(obs), obs * policy([1.0]))
    assert policy(jnp.ones(1)).dtype == np.float64 and policy(np.zeros((0, 1))).shape == (0, 1)
    with pytest.raises(ValueError, match=r"shape \(..., 1\), got \(2,\)"):
        policy([1.0, 2.0])
    with pytest.raises(ValueError, match="NaN"):
        policy([np.nan])


@pytest.mark.parametrize("learner", [LeastSquaresLearner(), RecursiveLeastSquaresLearner()])
def test_a_seed_does_not_depend_on_its_batch_or_on_evaluation(learner):
    together = mg.train(learner, Line(), trials=3, seeds=7, chunk=4).results
    alone = mg.train(learner, Line(), trials=3, seeds=1, first_seed=5).results
    assert_frame_equal(select_seeds(together, [5]), alone, rtol=1e-10)
    assert together.push.nunique() == 21
    sparse = mg.train(learner, Line(), trials=3, seeds=1, first_seed=5, evaluate_after=[3]).results
    assert sparse.push.equals(alone.push) and sparse.eval_return.notna().tolist() == [0, 0, 1]


def test_the_vmap_of_a_gpu_gives_what_the_loop_of_a_cpu_does(monkeypatch):
    looped = mg.train(LeastSquaresLearner(), Line(), trials=1, seeds=4, chunk=4).results
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    mapped = mg.train(LeastSquaresLearner(label="vmap"), Line(), trials=1, seeds=4, chunk=4).results
    assert_frame_equal(mapped, looped, rtol=1e-10)


def test_run_trial_under_vmap_gives_the_rows_of_train(x64):
    def get_second_return(gain):
        state, _ = mg.run_trial(LeastSquaresLearner(gain=gain), Line(), 3, 1)
        return mg.run_trial(LeastSquaresLearner(gain=gain), Line(), 3, 2, state)[1]["eval_return"]

    runs = [
        mg.train(LeastSquaresLearner(gain=g), Line(), trials=2, seeds=1, first_seed=3)
        for g in (0.5, 1.0)
    ]
    expected = [run.results.eval_return.iloc[-1] for run in runs]
    np.testing.assert_allclose(jax.jit(jax.vmap(get_second_return))(jnp.array([0.5, 1])), expected)


@dataclasses.dataclass(frozen=True)
class NonFiniteObsEnv(Line):
    """An episode that starts at `start` is observed as infinite."""

    start: float = 0.0

    def step(self, state, action, key):
        x, obs, reward, terminated = super().step(state, action, key)
        return x, jnp.where(state == self.start, jnp.inf, obs), reward, terminated


@pytest.mark.parametrize("chunk", [1, 4])
def test_one_seed_with_an_infinite_observation_fails_alone_and_is_counted(chunk):
    clean = mg.train(LeastSquaresLearner(), Line(), trials=3, seeds=8, chunk=chunk)
    env = NonFiniteObsEnv(start=float(clean.transitions(5).obs[6, 0]))
    run = mg.train(LeastSquaresLearner(), env, trials=3, seeds=8, chunk=chunk)
    (failure,) = run.failures.itertuples()
    assert (failure.seed, failure.trial) == (5, 2) and "infinite" in failure.cause
    assert select_seeds(run.results, [5]).status.tolist() == ["ok", *["non_finite_data"] * 2]
    others = [0, 1, 2, 3, 4, 6, 7]
    assert_frame_equal(
        select_seeds(run.results, others), select_seeds(clean.results, others), check_dtype=False
    )
    last, returns = run.summary().loc[3], select_seeds(clean.results, others).query("trial == 3")
    assert (last.seeds, last.failed, last.solved) == (8, 1, returns.solved.sum() / 8)
    assert last.median_return == pytest.approx(np.median([-np.inf, *returns.eval_return]), rel=1e-9)
    assert np.isfinite(run.policy(seed=5)([0.3]))  # its last good policy


def test_a_failed_fit_leaves_no_policy_and_a_bug_is_raised():
    run = mg.train(LeastSquaresLearner(gain=np.inf), Line(), trials=2, seeds=2)
    assert run.results.status.tolist() == ["fit_failed"] * 4
    with pytest.raises(ValueError, match="seed 0 has no policy: the model could not be fitted"):
        run.policy(seed=0)
    with pytest.raises(ArithmeticError, match="a bug in the learner"):
        mg.train(BrokenLearner(), Line(), seeds=2)


def test_a_simulator_that_raises_fails_only_its_seed():
    run = mg.train(
        LeastSquaresLearner(), HostLine(crash_seed=derive_reset_seed(1, 2)), trials=2, seeds=3
    )
    assert run.failures.values.tolist() == [
        [1, 2, "environment_error", "ConnectionError: the device is disconnected"]
    ]
    episodes = run.episodes(seed=2)
    np.testing.assert_allclose(episodes.obs[:, 0, 0], np.sin(range(4)))
    assert run.results.eval_return.iloc[-1] == pytest.approx(episodes.reward.sum(1).mean())


def test_only_steps_before_termination_count():
    run = mg.train(LeastSquaresLearner(), Line(position_limit=1.5), trials=2, seeds=4)
    steps = run.results.groupby("seed").env_steps.last()
    assert steps.min() < 12
    for seed in run.seeds:
        data = run.transitions(seed)
        assert len(data.obs) == steps[seed] and (np.abs(data.obs) <= 1.5).all()
        assert (data.terminated == (np.abs(data.next_obs[:, 0]) > 1.5)).all()


@dataclasses.dataclass(frozen=True)
class Float32Env(Line):
    """A float32 state and an integer reward."""

    def reset(self, key):
        return (jax.random.uniform(key, (1,), jnp.float32, -1, 1),) * 2

    def step(self, state, action, key):
        x = (state + 2 * action).astype(jnp.float32)
        return x, x, (jnp.abs(x[0]) < 0.5).astype(jnp.int32), False


def train_with_x64(enabled, out):
    jax.config.update("jax_enable_x64", enabled)
    settings = dict(jax.config.values)
    mg.train(LeastSquaresLearner(), Float32Env(), trials=2, seeds=1, out=out).policy(seed=0)([0.1])
    assert jax.config.values == settings


def test_fresh_processes_agree_with_x64_on_and_off_and_keep_their_settings(tmp_path):
    for enabled in (True, False):
        assert get_exit_status(train_with_x64, enabled, tmp_path / str(enabled)) == 0
    on, off = (pd.read_csv(tmp_path / name / "results.csv") for name in ("True", "False"))
    assert on.equals(off) and on.eval_return.tolist() == [6, 6]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"seeds": 0}, "seeds must be an integer, at least 1, got 0"),
        ({"trials": 2.5}, "trials must be an integer"),
        ({"first_seed": -1}, "first_seed must be"),
        ({"first_seed": 2**32}, "seeds must stay below"),
        ({"chunk": 0}, "chunk must be"),
        ({"evaluate_after": [0]}, "a trial to evaluate after"),
        ({"learner": LeastSquaresLearner(ridge=-1.0)}, "ridge must not be negative"),
        ({"learner": LeastSquaresLearner}, "the learner must be one such as"),
        ({"env": "cart-pole"}, "the environment must come from"),
        ({"env": Line(push=[2.0])}, "must be frozen and hashable"),
        ({"seeds": 10**9}, r"the results would need about [\d,.]+ GB"),
        ({"trials": 10**6, "seeds": 1}, r"rows in batches of 1 would need about [\d,.]+ GB"),
    ],
)
def test_a_bad_request_is_rejected_before_any_compile(arguments, message, compiles):
    with pytest.raises(ValueError, match=message):
        mg.train(**{"learner": LeastSquaresLearner(), "env": Line()} | arguments)
    assert not compiles


def test_4096_seeds_run_in_small_batches_of_one_program(compiles):
    run = mg.train(
        RecursiveLeastSquaresLearner(label="many"), Line(), trials=1, seeds=4096, evaluate_after=[]
    )
    assert run.results.seed.tolist() == list(range(4096)) and run.results.push.nunique() == 4096
    assert compiles.count("jit(_advance_batch)") == 1
    assert (
        max(
            batch.size
            for batch in split_into_batches(
                [Job(RecursiveLeastSquaresLearner(), Line(), Schedule(5), 4096)]
            )
        )
        <= 128
    )


def test_40_trials_compile_each_stage_once_for_each_of_a_few_sizes(compiles):
    learner = LeastSquaresLearner(label="long")
    run = mg.train(learner, Line(), trials=40, seeds=4)
    assert run.results.rows.tolist()[:40] == list(range(6, 241, 6))
    counts = collections.Counter(compiles)
    assert counts.pop("jit(update_learner)") == 3 and set(counts.values()) == {1}
    compiles.clear()
    mg.train(dataclasses.replace(learner, gain=0.5), Line(), trials=40, seeds=1, first_seed=9)
    assert not compiles  # neither a rate nor a seed costs another


def test_buffers_come_in_few_sizes_that_waste_at_most_half():
    sizes = {rows: get_capacity(rows) for rows in range(33, 100_000)}
    assert all(rows <= size < 2 * rows for rows, size in sizes.items())
    assert len(set(sizes.values())) < 20


def test_a_slow_seed_does_not_block_the_others(monkeypatch):
    monkeypatch.setattr(host_resources, "count_cores", lambda: 2)
    last_seed_ran = threading.Event()

    class BlockingEnv(HostLine):
        def open(self):
            simulator = super().open()

            def reset(seed, original=simulator.reset):
                if seed == derive_reset_seed(4, 2):
                    last_seed_ran.set()
                assert seed != derive_reset_seed(0, 1) or last_seed_ran.wait(120)
                return original(seed)

            simulator.reset = reset
            return simulator

    assert mg.train(
        LeastSquaresLearner(), BlockingEnv(), trials=2, seeds=5, evaluate_after=[]
    ).failures.empty


def test_batches_fill_every_gpu_and_fit_its_memory(monkeypatch):
    job = Job(LeastSquaresLearner(), Line(), Schedule(5), 1000)
    gpu = types.SimpleNamespace(memory_stats=lambda: {"bytes_limit": 200 * job.working_bytes})
    monkeypatch.setattr(resources, "get_accelerators", lambda: [gpu] * 4)
    batches = split_into_batches([job])
    assert len(batches) % 4 == 0 and all(50 < batch.size <= 100 for batch in batches)
    assert [seed for batch in batches for _, seed in batch.job_seed_pairs] == list(range(1000))


def train_on_two_devices(out):
    jax.config.update("jax_num_cpu_devices", 2)
    resources.get_accelerators, resources.get_working_memory = jax.devices, lambda: 2**30
    both, used = threading.Barrier(2, timeout=120), set()

    class BarrierEnv(HostLine):
        def open(self):
            both.wait()
            used.update(jnp.zeros(1).devices())
            return super().open()

    mg.train(LeastSquaresLearner(), BarrierEnv(), trials=1, seeds=2, evaluate_after=[], out=out)
    assert used == set(jax.devices())


def test_each_device_works_at_the_same_time(tmp_path):
    assert get_exit_status(train_on_two_devices, tmp_path) == 0
    expected = mg.train(
        LeastSquaresLearner(), HostLine(), trials=1, seeds=2, evaluate_after=[]
    ).results
    assert_frame_equal(mg.load(tmp_path).results, expected)


class TwoPushers(Line):
    spec = dataclasses.replace(Line().spec, action_low=(-1, -1), action_high=(1, 1), seats=(1, 1))

    def step(self, state, action, key):
        return super().step(state, action[:1], key)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TeamFormingLearner(LeastSquaresLearner):
    def specialize(self, spec):
        return PairLearner(member=self) if spec.seats else self


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PairLearner(LeastSquaresLearner):
    member: Learner = None

    def act(self, spec, *arguments, explore):
        action, carry = self.member.act(spec.get_agent_spec(0), *arguments, explore=explore)
        return jnp.append(action, 0.25), carry


def test_a_learner_may_become_a_team_for_a_task_with_seats(tmp_path):
    run = mg.train(TeamFormingLearner(), TwoPushers(), trials=1, seeds=1, out=tmp_path)
    assert run.learner == PairLearner(member=TeamFormingLearner())
    state, _ = mg.run_trial(TeamFormingLearner(), TwoPushers(), 0, 1)
    np.testing.assert_allclose(state.data.action[:6], run.transitions(0).action)
    assert mg.Agent(TeamFormingLearner(), run.spec).learner == run.learner
    stored = mg.load(tmp_path, learner=TeamFormingLearner())
    assert stored.policy(seed=0, agent=1)([0.5]) == [0.25]
    assert stored.policy(seed=0, agent=0)([0.5]) == run.policy(seed=0)([0.5])[:1]
    with pytest.raises(ValueError, match="agent must be from 0 to 1, got 2"):
        stored.policy(seed=0, agent=2)
