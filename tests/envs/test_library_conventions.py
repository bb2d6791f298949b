"""Wrappers, thresholds, time limits, options and precision, as each library defines them."""

import functools
import types

import gymnasium
import gymnax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from gymnax.wrappers import purerl
from gymnax.wrappers.compat import LegacyStepAPIWrapper
from jaxmarl.wrappers import baselines
from pettingzoo.utils import BaseParallelWrapper

from jaxmarl_gp import envs
from tests.envs.counters import (
    BOUNDS,
    UNBOUNDED_BOX,
    GymnasiumCounter,
    GymnaxCounter,
    JaxmarlCounter,
    PettingZooCounter,
    run_episode,
)


class ScalingMixin:
    """Multiplies observations by 2 and rewards by 100, in either library."""

    def step(self, *args):
        step = self._env.step if "_env" in vars(self) else super().step
        obs, state, reward, *rest = step(*args)
        scaled_obs = jax.tree.map(lambda x: 2 * x, obs)
        return scaled_obs, state, jax.tree.map(lambda r: 100 * r, reward), *rest


def add_scaling(base_class, *args):
    return type("Scaled", (ScalingMixin, base_class), {})(*args)


class StepEnvWrapper(purerl.GymnaxWrapper):
    def step_env(self, *args):
        obs, state, reward, *rest = self._env.step_env(*args)
        return 2 * obs, state, 100 * reward, *rest


class ActionRepeat(purerl.GymnaxWrapper):
    def step(self, key, state, action, params):
        return self._env.step(key, self._env.step(key, state, action, params)[1], action, params)


@pytest.mark.parametrize(
    "make",
    [
        lambda: envs.from_gymnax(add_scaling(purerl.GymnaxWrapper, GymnaxCounter())),
        lambda: envs.from_gymnax(purerl.LogWrapper(add_scaling(GymnaxCounter))),
        lambda: envs.from_gymnax(LegacyStepAPIWrapper(StepEnvWrapper(GymnaxCounter()))),
        lambda: envs.from_jaxmarl(add_scaling(baselines.JaxMARLWrapper, JaxmarlCounter(1))),
        lambda: envs.from_jaxmarl(baselines.LogWrapper(add_scaling(JaxmarlCounter, 1))),
    ],
)
def test_wrappers_apply_up_to_the_last_step(make):
    rows = run_episode(make(), [1])
    np.testing.assert_array_equal(rows.next_obs[:, 0], [2, 4, 6, 8, 10])
    np.testing.assert_array_equal(rows.reward, 100)
    assert not rows.terminated.any()


def test_adapter_leaves_the_users_environment_unchanged():
    env = purerl.LogWrapper(GymnaxCounter())
    envs.from_gymnax(env)
    params, key = env.default_params.replace(max_steps_in_episode=1), jax.random.key(0)
    assert env.step(key, env.reset(key, params)[1], jnp.zeros(1), params)[0] == 0  # it was reset


def test_action_repeat_shortens_the_episode():
    rows = run_episode(envs.from_gymnax(ActionRepeat(GymnaxCounter())), [0])
    np.testing.assert_array_equal(rows.next_obs[:, 0], [2, 4, 6])


def test_sticky_actions_repeat_the_initial_action():
    cart_pole = gymnax.make("CartPole-v1")[0]
    rows = run_episode(envs.from_gymnax(purerl.StickyActionWrapper(cart_pole, 1.0)), [1])
    assert (np.diff(rows.next_obs[:, 1]) < 0).all() and rows.terminated[-1]  # action 0 pushes left


def test_wrapper_that_cannot_be_traversed_raises():
    env = GymnaxCounter()
    env.step = functools.partial(env.step)
    with pytest.raises(ValueError, match="without its automatic reset"):
        envs.from_gymnax(env)


@pytest.mark.parametrize("name", ["gymnax:DiscountingChain-bsuite", "gymnax:GaussianBandit-misc"])
def test_float32_environments_step_under_float64(name):
    rows = run_episode(envs.make(name), [0], steps=2)
    assert rows.next_obs.dtype == np.float64 and (rows.next_obs != rows.obs).any()


@pytest.mark.parametrize("name", ["jaxmarl:SMAX", "jaxmarl:jaxnav"])
def test_float32_teams_trace_under_float64(name):
    env, key = envs.make(name), jax.random.key(0)
    with jax.enable_x64(True):
        state, _ = jax.eval_shape(env.reset, key)
        obs = jax.eval_shape(env.step, state, jnp.zeros(env.spec.action_dim), key)[1]
    assert (obs.shape, obs.dtype) == ((env.spec.state_dim,), np.float64)


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize(
    ("name", "returns", "expected"),
    [
        ("Taxi-v4", [4, 12, 6, 11], 1),
        ("Taxi-v4", [9] * 19 + [-200], 0),
        ("FrozenLake-v1", [1] * 14 + [0] * 6, 1),
        ("FrozenLake-v1", [1] * 13 + [0] * 7, 0),
        ("Pendulum-v1", [0, 0], np.nan),
    ],
)
def test_gymnasium_threshold_applies_to_the_mean_return(name, returns, expected):
    returns = np.array(returns, float)
    solved = envs.make(f"gymnasium:{name}").compute_solved(returns, np.zeros_like(returns))
    np.testing.assert_equal(float(solved), expected)


@pytest.mark.parametrize("wrapper", ["NormalizeObservation", "NormalizeReward"])
def test_running_normalization_is_rejected_unless_frozen(wrapper):
    def make_env(is_running):
        env = getattr(gymnasium.wrappers, wrapper)(GymnasiumCounter())
        env.update_running_mean = is_running
        return gymnasium.wrappers.TimeLimit(env, 4)

    with pytest.raises(ValueError, match=f"{wrapper} updates its statistics"):
        envs.from_gymnasium(lambda: make_env(True))
    rows = run_episode(envs.from_gymnasium(lambda: make_env(False)), [0])
    np.testing.assert_allclose(rows.next_obs - rows.obs, np.ones((4, 1)), rtol=1e-6)


def test_time_limit_is_found_in_a_delegate():
    # Multiwalker and pursuit keep `max_cycles` in an inner simulator.
    def make_env():
        env = PettingZooCounter()
        env.env = types.SimpleNamespace(max_cycles=500)
        return BaseParallelWrapper(env)

    assert envs.from_pettingzoo(make_env).spec.trial_steps == 500


def test_dict_observations_follow_the_order_of_their_space():
    class DictCounter(gymnasium.ObservationWrapper):
        def observation(self, x):
            return {"c": (1, {"y": x + 20}), "a": x + 10}

    def make_env():
        env = DictCounter(GymnasiumCounter())
        nested = spaces.Tuple([spaces.Discrete(2), spaces.Dict(y=UNBOUNDED_BOX)])
        env.observation_space = spaces.Dict(a=UNBOUNDED_BOX, c=nested)
        return env

    rows = run_episode(envs.from_gymnasium(make_env), [0], steps=1)
    assert (rows.obs.tolist(), rows.next_obs.tolist()) == ([[10, 1, 20]], [[11, 1, 21]])


def test_deepmind_control_has_its_own_time_limit():
    pytest.importorskip("dm_control")
    env = envs.make("gymnasium:dm_control/cartpole-swingup-v0", eval_episodes=1)
    rows = run_episode(env, [0.5], steps=2000)
    assert rows.obs.shape == (env.spec.trial_steps, 5) == (1000, 5) and not rows.terminated.any()


def test_options_reach_constructors_and_adapters():
    spec = envs.make("jaxmarl:MPE_simple_spread_v3", num_agents=2, trial_steps=9).spec
    assert (spec.seats, spec.trial_steps) == ((1, 1), 9)
    spec = envs.make("pettingzoo:mpe/simple_spread-v4", N=4, max_cycles=7).spec
    assert (spec.seats, spec.trial_steps) == ((1,) * 4, 7)
    assert envs.make("gymnasium:FrozenLake-v1", map_name="8x8").spec.state_sizes == (64,)
    for library in "gymnasium", "gymnax":
        rows = run_episode(envs.make(f"{library}:Pendulum-v1", g=0.0, trial_steps=3), [0])
        np.testing.assert_allclose(rows.next_obs[:, 2], np.full(3, rows.obs[0, 2]), rtol=1e-6)
    assert envs.make("tests.envs.counters:PettingZooCounter", agents=3).spec.seats == (1, 1, 1)


@pytest.mark.parametrize(
    "name", ["tug", "gymnasium:Pendulum-v1", "gymnax:Pendulum-v1", "pettingzoo:mpe/simple-v3"]
)
def test_unknown_option_raises_with_its_name(name):
    with pytest.raises(ValueError, match="gravty"):
        envs.make(name, gravty=1.0)


def test_adapters_accept_limits_and_exogenous_dimensions():
    options = {"exogenous": (2,), "state_low": (-2, -2, -9), "state_high": (2, np.inf, 9)}
    options["max_action_change"] = (0.5,)
    for env in (
        envs.from_gymnasium(lambda: gymnasium.make("Pendulum-v1"), **options),
        envs.from_functions(
            lambda key: jnp.zeros(3), lambda x, u, key: (x, 0), trial_steps=5, **BOUNDS, **options
        ),
    ):
        assert {name: getattr(env.spec, name) for name in options} == options


@pytest.mark.usefixtures("x64")
def test_seats_report_the_companion_actions_that_were_applied():
    companions = [lambda obs, key: jax.random.normal(key), lambda obs, key: 99.0]
    team_reward = {"team_reward": lambda rewards: rewards[0] + 1000 * rewards[2]}
    env = envs.Seat(envs.from_jaxmarl(JaxmarlCounter(3), **team_reward), companions, agent=1)
    key = jax.random.key(3)
    state, _ = env.reset(key)
    results = [(env.step(state, jnp.zeros(1), key)[2], env.get_companion_action(state, key))]
    team = envs.from_pettingzoo(lambda: PettingZooCounter(3), **team_reward)
    simulator = envs.Seat(team, companions, agent=1).open()
    simulator.reset(0)
    results.append((simulator.step(np.zeros(1))[1], simulator.get_companion_action()))
    for reward, (first, last) in results:
        assert last == 20 and float(reward) == pytest.approx(float(first) + 20_000, abs=1e-5)
    assert env.spec.companion_high == (20, 20)
