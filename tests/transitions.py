"""Synthetic transitions for the tests of models, planners and `CPT`."""

import numpy as np

import jaxmarl_gp as mg

# The spec of the guides' examples. Tests that use it share their compiled programs.
GUIDE_SPEC = mg.Spec(state_dim=1, action_low=-1, action_high=1, trial_steps=10)


def build_transitions(obs, action, reward, next_obs, terminated=False, trial=1):
    """Valid rows from arrays (n,) or (n, d). Scalars apply to every row."""
    count = len(obs)
    obs, action, next_obs = (np.array(a, float).reshape(count, -1) for a in (obs, action, next_obs))
    reward, terminated = np.full(count, reward, float), np.full(count, terminated)
    trial, valid = np.full(count, trial), np.ones(count, bool)
    return mg.Transitions(obs, action, reward, next_obs, terminated, trial, valid)


def simulate_first_order(row_count, seed=0, gain=0.5, noise_std=0.01):
    """One episode of x' = 0.8 x + gain · u + noise under uniform actions, with reward −x'²."""
    rng = np.random.default_rng(seed)
    action, x = rng.uniform(-1, 1, row_count), [0.0]
    for u in action:
        x.append(0.8 * x[-1] + gain * u + noise_std * rng.normal())
    return build_transitions(x[:-1], action, -np.square(x[1:]), x[1:], trial=1 + seed)
