"""The comparison of a new backup policy with its alternatives, on true dynamics."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmarl_gp as mg
from jaxmarl_gp.buffer import pack
from jaxmarl_gp.planning import Experience, Objective
from jaxmarl_gp.planning.action_grid import build_action_grid
from jaxmarl_gp.planning.subspace import build_subspace
from jaxmarl_gp.planning.task_statistics import compute_task_statistics
from jaxmarl_gp.planning.value_iteration import Backups, make_empty_values
from tests.transitions import build_transitions

pytestmark = pytest.mark.usefixtures("x64")
SPEC = mg.Spec(
    state_dim=2, action_low=(0,), action_high=(1,), trial_steps=30, discrete=True, terminates=True
)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Plane(mg.models.FittedModel):
    """Action i adds 1 to dimension i. Only dimension 1 leads to the goal."""

    spec: mg.Spec = SPEC

    def predict(self, state, action):
        return mg.models.Prediction(state + action, 0 * state, 0 * state)

    def predict_termination(self, next_state):
        return 1.0 * (next_state[1] >= 10), jnp.zeros(())


@jax.jit
def select_outward_weights(data):
    model, objective = Plane(), Objective(reward=lambda obs, action, next_obs: -1.0)
    experience = Experience.from_transitions(model, data)
    statistics = compute_task_statistics(model, objective, experience, None)
    values = make_empty_values(build_subspace(statistics, model.periodic, 2, 16, 0.1, 1.0), 16, 2)
    backups = Backups(model, objective, statistics, build_action_grid(SPEC, 2))
    return values.subspace.embed(backups.select_policy(values, values).outward_weights)


def test_outward_policy_ignores_a_dimension_that_leads_nowhere():
    # Dimension 0 has the smaller range, so with equal weights it attracts every step.
    action = np.repeat([0, 1], [2, 10])
    states = np.cumsum(np.vstack([np.zeros(2), np.eye(2)[action]]), axis=0)
    data = build_transitions(states[:-1], action, -np.ones(12), states[1:], np.arange(12) == 11)
    assert select_outward_weights(pack(data)).tolist() == [0, 1]
