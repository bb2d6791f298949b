"""`CPT` from end to end. Each spec and static setting compiles, so the tests share few of them."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmarl_gp as mg
from jaxmarl_gp.buffer import pack
from jaxmarl_gp.envs.base import Environment
from jaxmarl_gp.planning.value_iteration import GREEDY
from jaxmarl_gp.types import wrap_angle
from tests.transitions import GUIDE_SPEC, build_transitions, simulate_first_order

ENV = mg.envs.MultiCartPole()
SMALL = {"support": 32, "samples": 32, "history": 0}


def update_once(spec, data, learner=None):
    """The state and the diagnostics after a first update, in NumPy."""
    learner, key = learner or mg.CPT(), jax.random.key(0)
    with jax.enable_x64(True):
        learner = jax.tree.map(np.float64, learner)
        return jax.device_get(learner.update(spec, learner.init(spec, key), data, key))


@pytest.fixture(scope="module")
def run():
    return mg.train(mg.CPT(), ENV, trials=2, seeds=8, first_seed=1000)


def test_most_seeds_swing_the_pole_up_after_two_trials(run):
    last = run.results.query("trial == 2")
    assert last.solved.sum() >= 5 and last.eval_return.median() > -10
    assert (last.env_steps == 50).all() and not last.change_noticed.any()


def test_only_the_pole_dimensions_are_relevant(run):
    relevant = np.array([run.record(seed).memory.relevance > 0 for seed in run.seeds])
    assert relevant[:, :2].all() and relevant[:, 2:].mean() < 0.15


def test_nan_padding_does_not_change_the_state(run):
    data = pack(run.transitions(1000))

    def fill_padding_with_nan(leaf):
        return np.where(data.valid, leaf.T, np.nan).T if leaf.dtype == float else leaf

    padded = jax.tree.map(fill_padding_with_nan, data)
    jax.tree.map(np.testing.assert_array_equal, *(update_once(ENV.spec, d) for d in (data, padded)))


def test_plan_is_invariant_to_the_order_and_units_of_dimensions(run, monkeypatch):
    order = np.array([0, 5, 3, 7, 1, 6, 2, 4])
    units = np.array([1, 1e3, 0.01, 3.6, 57.3, 1e-4, 39.4, 1e5])
    data = pack(run.transitions(1000))
    other = dataclasses.replace(
        data, obs=data.obs[:, order] * units, next_obs=data.next_obs[:, order] * units
    )
    original, permuted = (update_once(ENV.spec, rows)[0] for rows in (data, other))
    np.testing.assert_allclose(permuted.relevance, original.relevance[order], atol=1e-3)

    # The reward's distance terms are norms of adjacent columns in their own units, and so are not
    # invariant. No other test uses this `support`, so the programs are traced without them.
    monkeypatch.setattr("jaxmarl_gp.models.reward.NORM_WIDTHS", (len(order) + 1,))
    states = [update_once(ENV.spec, rows, mg.CPT(support=56))[0] for rows in (data, other)]
    np.testing.assert_allclose(*(state.plan.values.gp.max_value for state in states), rtol=1e-2)


def test_rollout_has_the_moments_of_sampled_rollouts(run):
    model, data, rng = run.model(1000), run.transitions(1000), np.random.default_rng(0)
    means, covariances = model.rollout(data.obs[0], data.action[:3])
    obs = np.tile(data.obs[0], (4000, 1))
    for action, mean, covariance in zip(data.action[:3], means, covariances, strict=True):
        center, variance = model.predict(obs, action)
        obs = center + np.sqrt(variance) * rng.normal(size=obs.shape)
        errors, std = obs - mean, np.sqrt(np.diag(covariance))
        errors[:, 0] = wrap_angle(errors[:, 0])
        np.testing.assert_allclose((errors / std).mean(0), 0, atol=0.1)
        expected = covariance / np.outer(std, std)
        np.testing.assert_allclose(np.cov((errors / std).T), expected, atol=0.15)


@pytest.mark.parametrize(
    "settings", [{"discount": 1.0}, {"optimism": -1.0}, {"samples": 2}, {"jitter": np.inf}]
)
def test_out_of_range_setting_raises_before_any_compile(settings, compiles):
    with pytest.raises(ValueError, match=next(iter(settings))):
        mg.train(mg.CPT(**settings), ENV)
    assert not compiles


# A scalar system with a dense reward, on which iLQR acts.


@pytest.mark.parametrize("glitch", [None, 65535, 1e200])
def test_ilqr_policy_is_deadbeat_and_glitches_are_counted(glitch):
    data = simulate_first_order(50)
    if glitch:
        data.obs[20] = data.next_obs[19] = glitch
    run = mg.fit(data, spec=GUIDE_SPEC, learner=mg.CPT(), validate=False)
    (row,) = run.results.itertuples()
    assert (row.planner, row.excluded_rows) == ("ilqr", 2 if glitch else 0)
    actions = [run.policy(0)([x])[0] for x in (-0.4, 0.2, 0.9)]
    np.testing.assert_allclose(actions, [0.64, -0.32, -1], atol=0.05)


# Discrete actions and terminations, on which one backup acts.

DISCRETE_LEARNER = mg.CPT(discount=0.9, **SMALL)


def step_corridor(x, action, key):
    x = jnp.maximum(x + 0.25 * action, -1.0)
    return x, -1.0, x[0] > 0.6


CORRIDOR = mg.envs.from_functions(
    lambda key: jax.random.uniform(key, (1,), minval=-0.4, maxval=-0.15),
    step_corridor,
    action_low=-1,
    action_high=1,
    trial_steps=15,
    discrete=True,
)


def test_discrete_policy_takes_the_shortest_path_to_termination():
    run = mg.train(DISCRETE_LEARNER, CORRIDOR, trials=4, seeds=2)
    last = run.results.query("trial == 4")
    assert last.eval_return.tolist() == [-4, -4] and set(last.planner) == {"backup"}


@pytest.mark.parametrize(("terminated", "value"), [(False, 10.0), (True, 1.0)])
def test_value_bootstraps_on_truncation_but_not_on_termination(terminated, value):
    obs, action = np.random.default_rng(0).uniform(-1, 1, (2, 10))
    data = build_transitions(obs, action.round(), 1, -obs, terminated, np.arange(1, 11))
    gp = update_once(CORRIDOR.spec, data, DISCRETE_LEARNER)[0].plan.values.gp
    np.testing.assert_allclose([gp.min_value[GREEDY], gp.max_value[GREEDY]], value, rtol=0.01)


def test_untried_discrete_action_is_uncertain():
    obs, action = np.random.default_rng(0).uniform(-1, 1, 30), np.arange(30) % 2
    data = build_transitions(obs, action, -1, obs + 0.25 * action)
    model = mg.models.Model(update_once(CORRIDOR.spec, data, DISCRETE_LEARNER)[0].model)
    untried, *tried = np.sqrt(model.predict([0.0], [[-1], [0], [1]])[1][:, 0])
    assert untried > 0.1 and max(tried) < 0.01


def test_too_many_discrete_companion_actions_raise_only_if_observed():
    companion = {"companion_seats": (1,), "companion_low": 0, "companion_high": 9999}
    spec = dataclasses.replace(CORRIDOR.spec, **companion)
    assert mg.CPT().specialize(spec) == mg.CPT()
    with pytest.raises(ValueError, match=r"256 discrete actions.*companion_high=\(9999"):
        mg.CPT(observe_actions=True).specialize(spec)


# Set-point tracking with a known reward, a state limit and a rate limit.

LEVEL_LIMIT, RATE_LIMIT = 1.0, 0.4


def compute_next_level(level, action):
    return 0.8 * level + 0.4 * action


def reset_tank(key):
    return jnp.array([0.0, jax.random.uniform(key, minval=0.2, maxval=1.5)])


@pytest.fixture(scope="module")
def tracking_run():
    env = mg.envs.from_functions(
        reset_tank,
        lambda x, u, key: (x.at[0].set(y := compute_next_level(x[0], u[0])), -((y - x[1]) ** 2)),
        action_low=-1,
        action_high=1,
        trial_steps=30,
        exogenous=1,
        state_high=[LEVEL_LIMIT, np.inf],
        max_action_change=RATE_LIMIT,
    )
    learner = mg.CPT(reward=mg.TrackingReward(0, 1, action_change_weight=0.01), horizon=8, **SMALL)
    return mg.train(learner, env, trials=4, seeds=1, evaluate_after=[])


def control_level(run, level, setpoint, disturbance=0.0):
    """The levels (40,) after each step. Asserts that the actions are within their limits."""
    controller, levels, actions = run.policy(0).make_controller(), [level], [0.0]
    for _ in range(40):
        actions.append(controller([levels[-1], setpoint])[0])
        levels.append(compute_next_level(levels[-1], actions[-1]) + disturbance)
    assert np.abs(actions).max() <= 1 and np.abs(np.diff(actions)).max() <= RATE_LIMIT
    return np.array(levels[1:])


def test_exploration_respects_the_limits(tracking_run):
    data = tracking_run.transitions(0)
    assert tracking_run.failures.empty and 0.5 < data.next_obs[:, 0].max() <= LEVEL_LIMIT
    assert np.abs(np.diff(data.action.reshape(4, -1), prepend=0)).max() <= RATE_LIMIT


@pytest.mark.parametrize("disturbance", [0.0, -0.05])
def test_tracking_has_no_steady_state_error(tracking_run, disturbance):
    levels = control_level(tracking_run, 0.0, 0.6, disturbance)
    np.testing.assert_allclose(levels[-10:], 0.6, atol=0.01)


def test_unreachable_setpoint_is_approached_up_to_the_limit(tracking_run):
    levels = control_level(tracking_run, 0.0, 1.8)
    assert levels.max() <= LEVEL_LIMIT and levels[-1] > 0.8 * LEVEL_LIMIT


def test_start_outside_the_limits_returns_to_them(tracking_run):
    levels = control_level(tracking_run, 2.0, 1.8)
    assert levels[0] == pytest.approx(compute_next_level(2.0, -RATE_LIMIT), abs=1e-3)
    assert levels[2:].max() <= LEVEL_LIMIT


def test_stateless_call_of_a_rate_limited_policy_raises(tracking_run):
    with pytest.raises(ValueError, match="make_controller"):
        tracking_run.policy(0)([0.0, 0.5])


# An observed companion whose policy changes.


@dataclasses.dataclass(frozen=True)
class ChangingCompanionEnv(Environment):
    """x' = (x + action + companion's) / 2. The companion's mean action changes sign in trial 3."""

    bias: float = 0.5
    spec = dataclasses.replace(
        GUIDE_SPEC, trial_steps=15, companion_seats=1, companion_low=-np.inf, companion_high=np.inf
    )

    def reset(self, key):
        return (jax.random.uniform(key, (1,), minval=-0.2, maxval=0.2),) * 2

    def get_companion_action(self, state, key):
        return self.bias + 0.05 * jax.random.normal(key, (1,))

    def step(self, state, action, key):
        x = (state + action + self.get_companion_action(state, key)) / 2
        return x, x, -(x[0] ** 2), jnp.array(False)

    def at_trial(self, trial):
        return dataclasses.replace(self, bias=jnp.where(trial >= 3, -self.bias, self.bias))


def test_changed_companion_is_detected_and_compensated():
    learner = mg.CPT(observe_actions=True, horizon=1, update_growth=None, **SMALL)
    run = mg.train(learner, ChangingCompanionEnv(), trials=4, seeds=1, evaluate_after=[])
    assert run.results.change_noticed.tolist() == [False, False, True, False]
    assert run.results.changed_companion.tolist() == [-1, -1, 0, -1]
    mean, variance = run.model(0).predict_companions([0.0])
    np.testing.assert_allclose([mean[0], variance[0] ** 0.5], [-0.5, 0.05], atol=0.03)
    assert run.policy(0)([0.0])[0] == pytest.approx(0.5, abs=0.1)
