import jax
import numpy as np
import pytest

import jaxmarl_gp as mg

ENV = mg.envs.MultiCartPole()


def test_dil_learns_to_swing_up_in_bounded_memory():
    options = {"seeds": 1, "first_seed": 1000, "evaluate_after": range(50, 151, 10)}
    early, late = (mg.train(mg.DIL(), ENV, trials=n, **options) for n in (1, 150))
    assert late.results.eval_return.max() > -12  # hanging still earns −50
    sizes = [jax.tree.map(np.shape, run.record(1000).memory) for run in (early, late)]
    assert sizes[0] == sizes[1]


def test_value_bootstraps_on_truncation_and_ignores_padding(x64):
    """A reward of 1 at γ = 0.9 has the value 10, or 1 if the episode terminates with it."""
    spec = mg.Spec(
        state_dim=1,
        action_low=(0,),
        action_high=(0,),
        trial_steps=9,
        discrete=True,
        terminates=True,
    )
    learner = mg.DIL(centres=4, buffer=16, replays=200, discount=0.9, ridge=1e-5)
    obs, key = np.array([0.0] * 4 + [1.0] * 4 + [np.nan])[:, None], jax.random.key(0)
    valid = np.arange(9) < 8
    data = mg.Transitions(obs, 0 * obs, 1 + 0 * obs[:, 0], obs, obs[:, 0] == 1, 1 * valid, valid)
    q = jax.jit(learner.update, static_argnums=0)(spec, learner.init(spec, key), data, key)[0].q
    np.testing.assert_allclose(
        q.compute_values(*q.compute_factors(obs[3:5], np.ones((1, 1)))), [[10], [1]], atol=0.01
    )


def test_invalid_config_raises_value_error():
    with pytest.raises(ValueError, match="epsilon must be from 0 to 1"):
        mg.train(mg.DIL(epsilon=2.0), ENV)
