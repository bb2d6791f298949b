import sys
import textwrap

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.utils.env_checker import check_env
from pettingzoo.test import parallel_api_test, parallel_seed_test

import jaxmarl_gp as mg
from jaxmarl_gp import envs
from tests.envs.counters import (
    BOUNDS,
    UNBOUNDED_BOX,
    UNIT_BOX,
    GymnasiumCounter,
    GymnaxCounter,
    JaxmarlCounter,
    PettingZooCounter,
    run_episode,
    select_zero_action,
)
from tests.tiny import LeastSquaresLearner

COUNTERS = {
    "gymnasium": lambda: envs.from_gymnasium(GymnasiumCounter),
    "gymnax": lambda: envs.from_gymnax(GymnaxCounter()),
    "jaxmarl": lambda: envs.Seat(envs.from_jaxmarl(JaxmarlCounter()), [select_zero_action]),
    "pettingzoo": lambda: envs.Seat(
        envs.from_pettingzoo(PettingZooCounter), [select_zero_action], agent=1
    ),
    "functions": lambda: envs.from_functions(
        lambda key: jnp.zeros(1, jnp.float32),
        lambda x, u, key: (x + 1 + 0 * u, 1),
        trial_steps=5,
        **BOUNDS,
    ),
}


@pytest.mark.parametrize("adapter", COUNTERS)
def test_no_stored_transition_crosses_a_reset(adapter):
    run = mg.train(LeastSquaresLearner(), COUNTERS[adapter](), trials=2, seeds=1, evaluate_after=[])
    data = run.transitions(0)
    np.testing.assert_array_equal(data.obs[:, 0], [0, 1, 2, 3, 4] * 2)
    np.testing.assert_array_equal(data.next_obs - data.obs, 1)
    assert data.obs.dtype == data.reward.dtype == np.float64
    assert not data.terminated.any() and not jax.config.jax_enable_x64


@pytest.mark.parametrize(
    "make",
    [
        lambda: envs.from_gymnasium(lambda: GymnasiumCounter(terminates=True)),
        lambda: envs.Seat(envs.from_jaxmarl(JaxmarlCounter(max_steps=9)), [select_zero_action]),
        lambda: envs.from_functions(
            lambda key: 0.0, lambda x, u, key: (x + 1, 0, x == 4), trial_steps=9, **BOUNDS
        ),
    ],
)
def test_termination_before_the_time_limit_is_reported(make):
    env = make()
    assert env.spec.terminates and run_episode(env, [0]).terminated.tolist() == [0, 0, 0, 0, 1]


@pytest.mark.parametrize(
    "make",
    [
        lambda **options: envs.from_jaxmarl(JaxmarlCounter(11), **options),
        lambda **options: envs.from_pettingzoo(lambda: PettingZooCounter(11), **options),
    ],
)
def test_eleven_agents_keep_their_order(make):
    companions = [lambda obs, key, i=i: obs[i] // 100 for i in range(11) if i != 3]
    rows = run_episode(
        envs.Seat(make(team_reward=lambda r: r @ 2.0 ** np.arange(11)), companions, 3), [3]
    )
    np.testing.assert_array_equal(rows.obs[0], 100 * np.arange(11))
    np.testing.assert_array_equal(rows.reward, np.arange(11) @ 2 ** np.arange(11))
    np.testing.assert_allclose(run_episode(make(), np.arange(11)).reward, 5)


def test_agent_exit_raises_with_its_name():
    team = envs.from_pettingzoo(lambda: PettingZooCounter(exiting_agent="agent_1"))
    with pytest.raises(ValueError, match="agent_1 is absent"):
        run_episode(team, [0, 0])


def test_gymnasium_episodes_and_thresholds_match_the_library():
    env, native = envs.make("gymnasium:CartPole-v1"), gymnasium.make("CartPole-v1")
    assert (env.spec.discrete, env.spec.action_high, env.spec.trial_steps) == (True, (1,), 500)
    rows = run_episode(env, [1])
    np.testing.assert_array_equal(rows.obs[0], native.reset(seed=0)[0])
    for next_obs, terminated in zip(rows.next_obs, rows.terminated, strict=True):
        np.testing.assert_equal((next_obs, terminated), native.step(1)[:3:2])
    assert terminated
    for steps, success in (474, 0), (475, 1):
        balanced = mg.Transitions(0, 0, np.ones(500), 0, 0, 0, np.arange(500) < steps)
        assert env.judge(balanced)[0] == success
    assert envs.make("gymnasium:Pendulum-v1").eval_episodes == 100


@pytest.mark.parametrize(
    ("name", "sizes"), [("FrozenLake-v1", (16,)), ("Blackjack-v1", (32, 11, 2))]
)
def test_discrete_observations_make_a_tabular_task(name, sizes):
    env = envs.make(f"gymnasium:{name}")
    assert env.spec.state_sizes == sizes and (run_episode(env, [1]).obs < sizes).all()


def test_discrete_actions_may_have_a_nonzero_start():
    env = envs.from_gymnasium(lambda: GymnasiumCounter(actions=spaces.Discrete(3, start=-1)))
    assert (env.spec.action_low, env.spec.action_high) == ((-1,), (1,))
    assert len(run_episode(env, [-1]).reward) == 5


def test_discrete_actions_have_the_dtype_of_their_space():
    assert len(run_episode(envs.make("gymnax:FourRooms-misc"), [1], steps=2).reward)


def test_gymnax_steps_match_gymnasium():
    for name, action, steps in ("Pendulum-v1", [1.5], 200), ("CartPole-v1", [1], None):
        rows, native = (
            run_episode(envs.make(f"gymnax:{name}"), action),
            gymnasium.make(name).unwrapped,
        )
        first = rows.obs[0]
        native.state = first if len(first) == 4 else np.array([np.arctan2(*first[1::-1]), first[2]])
        expected = native.step(np.array(action) if steps else 1)[0]
        np.testing.assert_allclose(rows.next_obs[0], expected, atol=1e-5)
        assert rows.terminated[-1] != (len(rows.reward) == steps)


@pytest.mark.parametrize(
    "name",
    [
        "jaxmarl:MPE_simple_spread_v3",
        "pettingzoo:mpe2.simple_spread_v4",
        "pettingzoo:mpe/simple_spread-v4",
    ],
)
def test_simple_spread_spaces_and_moves(name):
    team = envs.make(name)
    assert (team.spec.seats, team.spec.state_dim, team.spec.discrete) == ((1, 1, 1), 54, True)
    rows = run_episode(team, [1, 2, 4])
    assert len(rows.reward) == 25 and not rows.terminated.any()
    speeds = rows.next_obs[-1].reshape(3, 18)[:, :2]
    np.testing.assert_allclose(speeds, [[-2, 0], [2, 0], [0, 2]], atol=0.1)


def test_user_factories(tmp_path, monkeypatch):
    source = """
        import gymnasium, gymnax, jaxmarl_gp as mg
        built_in = lambda: mg.envs.MultiCartPole(carts=6)
        hosted = lambda: gymnasium.make("Pendulum-v1")
        pair = lambda: gymnax.make("CartPole-v1")
        number = lambda: 3
    """
    (tmp_path / "my_tasks.py").write_text(textwrap.dedent(source))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    sizes = [
        envs.make(f"my_tasks:{name}").spec.state_dim for name in ("built_in", "hosted", "pair")
    ]
    assert sizes == [14, 3, 4]
    with pytest.raises(ValueError, match="must return an environment, got int"):
        envs.make("my_tasks:number")
    with pytest.raises(ValueError, match="no function 'absent'"):
        envs.make("my_tasks:absent")


SHARED = GymnasiumCounter()


@pytest.mark.parametrize(
    ("make_env", "cause"),
    [
        (lambda: GymnasiumCounter(actions=UNBOUNDED_BOX), "unbounded"),
        (lambda: GymnasiumCounter(spaces.Box(0, 255, (8, 8, 3), np.uint8)), "images"),
        (lambda: GymnasiumCounter(actions=spaces.Dict(x=UNIT_BOX)), "Dict spaces"),
        (lambda: GymnasiumCounter(spaces.Dict(x=spaces.Text(3))), "Text spaces"),
        (lambda: gymnasium.make_vec("Pendulum-v1", 2), "vector environment"),
        (lambda: SHARED, "one environment twice"),
        (SHARED, "not the environment itself"),
        (PettingZooCounter, "expected a gymnasium"),
    ],
)
def test_unsupported_environments_raise_value_error(make_env, cause):
    with pytest.raises(ValueError, match=cause):
        envs.from_gymnasium(make_env)


def test_invalid_names_and_companions_raise_value_error():
    for name in (
        "cartpole",
        "gymnasium:Nothing-v0",
        "gymnax:Nothing-v0",
        "jaxmarl:Nothing",
        "pettingzoo:mpe/nothing-v0",
    ):
        with pytest.raises(ValueError, match=name.split(":")[-1].removesuffix("-v0")):
            envs.make(name)
    with pytest.raises(ValueError, match="requires 2 companions, got 1"):
        envs.Seat(envs.MultiCartPoleTeam(), [select_zero_action])
    with pytest.raises(ValueError, match="must return 2 values in all, got 9"):
        run_episode(
            envs.Seat(envs.MultiCartPoleTeam(), [select_zero_action, lambda obs, key: obs]), [0]
        )


@pytest.mark.parametrize("extra", ["gymnasium", "gymnax", "jaxmarl", "pettingzoo"])
def test_missing_extra_raises_with_its_name(extra, monkeypatch):
    monkeypatch.setitem(sys.modules, extra, None)
    with pytest.raises(ModuleNotFoundError, match=rf"jaxmarl-gp\[{extra}\]"):
        envs.make(f"{extra}:anything")


@pytest.mark.filterwarnings("ignore:.*(infinity|symmetric)")
@pytest.mark.parametrize(
    "name",
    ["multi-cart-pole", "cart-pole", "double-pendulum", "gridworld", "linear-system", "servo"],
)
def test_our_tasks_pass_gymnasiums_checker(name):
    task = envs.make(name)
    exported = envs.to_gymnasium(task)
    check_env(exported, skip_render_check=True)
    exported.reset(seed=0)
    truncations = [exported.step(exported.action_space.sample())[3] for _ in range(task.eval_steps)]
    assert truncations[-1] and not any(truncations[:-1])


def test_our_team_passes_pettingzoos_checkers():
    team = envs.MultiCartPoleTeam()
    exported = envs.to_pettingzoo(team)
    parallel_api_test(exported, num_cycles=60)
    parallel_seed_test(lambda: envs.to_pettingzoo(team))
    exported.reset(seed=0)
    obs = exported.step({"agent_2": [2.0], "agent_0": [0.0], "agent_1": [-1.0]})[0]
    np.testing.assert_allclose(obs["agent_1"][5::2], [0.1, 0.2])
