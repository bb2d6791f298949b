"""Edited code is never served from a cache, and never appended to a run of the old code."""

import dataclasses
import functools
import os
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmarl_gp as mg
from jaxmarl_gp.buffer import make_empty
from jaxmarl_gp.training.compilation import enable_compilation_cache
from jaxmarl_gp.training.fingerprint import LearnerScope
from jaxmarl_gp.training.replay import compare_rows
from tests.processes import get_exit_status
from tests.tiny import HostLine, LeastSquaresLearner, Line, LineSimulator

CONSTANTS = {"push": 0.5, "bonus": 0.0, "noise": 0.0, "scale": 1.0}


class EditableLine(Line):
    def step(self, state, action, key):
        x = state + np.array([CONSTANTS["push"]]) * action
        return x, x, CONSTANTS["bonus"] - x[0] ** 2, False


class EditableSimulator(LineSimulator):
    def step(self, action):
        noise = CONSTANTS["noise"] * np.random.default_rng().normal()
        obs, reward, *flags = super().step(CONSTANTS["push"] * action + noise)
        return obs, reward + CONSTANTS["bonus"], *flags


class EditableHostLine(HostLine):
    def open(self):
        return EditableSimulator()


def compute_reward(obs, action, next_obs):
    return CONSTANTS["bonus"] * jnp.ones(())


@functools.partial(jax.jit, static_argnums=0)
def call_in_nested_jit(reward, data):
    return reward(data.obs[0], data.action[0], data.next_obs[0]) * CONSTANTS["scale"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ReportingLearner(LeastSquaresLearner):
    def update(self, spec, state, data, key):
        state, info = super().update(spec, state, data, key)
        return state, info | {"reported": call_in_nested_jit(self.reward, data)}


def test_an_edited_environment_is_compiled_again_and_an_unchanged_one_is_not(monkeypatch, compiles):
    def estimate_push():
        run = mg.train(LeastSquaresLearner(ridge=0.0), EditableLine(), trials=1, seeds=1)
        return run.results.push[0]

    assert estimate_push() == pytest.approx(0.5)
    monkeypatch.setitem(CONSTANTS, "push", -0.2)
    compiles.clear()
    assert estimate_push() == pytest.approx(-0.2) and "jit(update_learner)" not in compiles
    monkeypatch.undo()
    compiles.clear()
    assert estimate_push() == pytest.approx(0.5) and not compiles


def test_an_edited_reward_reaches_nested_programs(monkeypatch):
    for bonus in (1.0, 2.0):
        monkeypatch.setitem(CONSTANTS, "bonus", bonus)
        agent = mg.Agent(ReportingLearner(reward=compute_reward), Line().spec)
        agent.observe([0], [1], 0, [2])
        assert agent.learn()["reported"] == bonus


def test_the_fingerprint_of_a_built_in_learner_follows_its_reward(monkeypatch):
    def get_digest():
        return LearnerScope(mg.CPT(reward=compute_reward), Line().spec).digest

    before = get_digest()
    assert get_digest() == before and LearnerScope(mg.CPT(), Line().spec).digest is None
    monkeypatch.setitem(CONSTANTS, "bonus", 1.0)
    assert get_digest() != before


@pytest.mark.parametrize("env", [EditableLine(), EditableHostLine()])
@pytest.mark.parametrize(
    ("name", "value", "message"),
    [("bonus", 100.0, "another reward at step 0"), ("push", 0.5001, "another next_obs at step")],
)
def test_a_run_of_an_edited_environment_is_not_resumed(
    env, name, value, message, tmp_path, monkeypatch
):
    train = functools.partial(mg.train, LeastSquaresLearner(), env, seeds=1, out=tmp_path)
    stored = train(trials=1).results
    monkeypatch.setitem(CONSTANTS, name, value)
    for trials in (1, 2):
        with pytest.raises(ValueError, match=message):
            train(trials=trials)
    monkeypatch.undo()
    assert train(trials=2).results.push[0] == stored.push[0]


def test_a_simulator_with_unseeded_noise_resumes_unless_its_reward_is_edited(tmp_path, monkeypatch):
    monkeypatch.setitem(CONSTANTS, "noise", 0.01)
    train = functools.partial(mg.train, LeastSquaresLearner(), EditableHostLine(), seeds=4)
    assert [len(train(trials=n, out=tmp_path).results) for n in (3, 4)] == [12, 16]
    monkeypatch.setitem(CONSTANTS, "bonus", 100.0)
    with pytest.raises(ValueError, match="another reward"):
        train(trials=5, out=tmp_path)


def test_rounding_errors_that_chaos_amplifies_are_not_an_edit():
    def simulate(offset):
        states = [0.3]
        for _ in range(200):
            states.append(4 * states[-1] * (1 - states[-1]) + offset)
        obs, next_obs = np.c_[states[:-1]], np.c_[states[1:]]
        empty = make_empty(Line().spec, 200)
        return dataclasses.replace(empty, obs=obs, next_obs=next_obs, reward=next_obs[:, 0])

    stored, rounded, edited = (simulate(offset) for offset in (0, -1e-15, -1e-7))
    assert abs(stored.obs - rounded.obs).max() > 0.5
    assert not compare_rows(stored, rounded) and compare_rows(stored, edited)


def test_a_run_of_an_edited_learner_is_not_resumed(tmp_path, monkeypatch):
    learner = ReportingLearner(reward=compute_reward)
    mg.train(learner, Line(), trials=1, seeds=1, evaluate_after=[], out=tmp_path)
    monkeypatch.setitem(CONSTANTS, "scale", 2.0)
    with pytest.raises(ValueError, match="the learner's code differs"):
        mg.train(learner, Line(), trials=2, seeds=1, out=tmp_path)


def compile_with_cache(directory):
    warnings.simplefilter("error")
    os.environ.pop("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", None)
    enable_compilation_cache(directory)
    assert jax.jit(jnp.sin)(np.zeros(1)) == 0


def test_a_truncated_cache_entry_is_replaced(tmp_path):
    assert get_exit_status(compile_with_cache, tmp_path) == 0
    (entry,) = tmp_path.glob("jit_sin-*-cache")
    entry.write_bytes(entry.read_bytes()[:100])
    assert get_exit_status(compile_with_cache, tmp_path) == 0 and entry.stat().st_size > 100
