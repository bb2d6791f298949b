"""What a CPT learner has planned: its sample states (Figure 3), its values and its policy."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmarl_gp.app.plots.figure import (
    Figure,
    escape_mathtext,
    get_action_labels,
    get_state_labels,
    make_panels,
)
from jaxmarl_gp.app.plots.state_maps import build_state_grid, plot_state_maps, resolve_dims
from jaxmarl_gp.gp.precision import with_float64
from jaxmarl_gp.learners.cpt_paper import PaperCPTState
from jaxmarl_gp.learners.team import TeamState
from jaxmarl_gp.planning.value_iteration import GREEDY
from jaxmarl_gp.training.policy import MAX_BATCH_SIZE, Policy
from jaxmarl_gp.training.run import Run
from jaxmarl_gp.types import wrap_angle

MPC_STRIDE = 3  # in grid points, since each action of MPC is a trajectory optimization


def sample_sets(
    runs: Mapping[str, Run],
    seed: int,
    dims: Sequence[int] | None = None,
    names: Sequence[str] = (),
    *,
    agent: int | None = None,
) -> Figure:
    """Figure 3: a seed's sample states in each named run; for a team, those of one `agent`."""
    figure, panels = make_panels(len(runs), (3.2, 3.2), sharex=True, sharey=True)
    for axes, (title, run) in zip(panels, runs.items(), strict=True):
        shown, labels = resolve_dims(run.spec, dims), get_state_labels(run.spec, names)
        if not _has_values(state := _get_agent_state(run, seed, agent)):
            raise ValueError(
                f"seed {seed} of {title!r} has no sample states: only cpt-paper keeps them, and "
                "cpt where few dimensions of the state are relevant"
            )
        samples = np.unique(_get_sample_states(state), axis=0)
        axes.plot(*np.column_stack([samples[:, shown], 0 * samples[:, 0]]).T[:2], "+", ms=5)
        axes.set(xlabel=labels[shown[0]], title=f"{escape_mathtext(title)}: {len(samples)} states")
    if len(shown) == 2:
        panels[0].set_ylabel(labels[shown[1]])
    return figure


def value_and_policy(
    run: Run,
    seed: int,
    dims: Sequence[int] | None = None,
    names: Sequence[str] = (),
    *,
    agent: int | None = None,
) -> Figure:
    """GR_v, if the learner has it, and the greedy action, with the visited states as dots.

    Args:
        run: Of any learner with continuous states.
        seed: The seed's number.
        dims: One or two dimensions of the state; by default the first two. The others are at their
            medians. A cosine-sine pair counts as its angle, at the index of whichever comes first.
        names: Labels of the state's dimensions.
        agent: The member of a team.
    """
    grid, state = build_state_grid(run, seed, dims, names), _get_agent_state(run, seed, agent)
    maps = {"value": _evaluate_values(state, grid.states)} if _has_values(state) else {}
    stride = MPC_STRIDE if _uses_mpc(state) and len(grid.dims) == 2 else 1
    centers = np.indices(grid.mesh[0].shape) // stride * stride + stride // 2
    rows, inverse = np.unique(np.ravel_multi_index(centers, centers[0].shape), return_inverse=True)
    actions = _select_first_actions(run.policy(seed, agent), grid.obs[rows])[inverse.ravel()].T
    maps |= dict(zip(get_action_labels(len(actions)), actions, strict=True))
    return plot_state_maps(grid, maps)


def _select_first_actions(policy: Policy, obs: np.ndarray) -> np.ndarray:
    """A new controller's action (n, a) at each of (n, state_dim), which needs no history."""
    batches = np.split(obs, range(MAX_BATCH_SIZE, len(obs), MAX_BATCH_SIZE))
    actions = np.vstack([policy.make_controller().advance(batch) for batch in batches])
    return actions[:, policy.action_slice]


def _get_agent_state(run: Run, seed: int, agent: int | None) -> Any:
    if agent is not None:
        run.spec.get_action_slice(agent)
    if not isinstance(state := run.ready(seed), TeamState):
        return state
    if agent is None:
        last = len(state.best.states) - 1
        raise ValueError(f"each member of a team has its own values: pass agent=0 to {last}")
    return state.best.states[agent]


def _uses_mpc(state: Any) -> bool:
    return bool(getattr(getattr(state, "plan", None), "uses_mpc", False))


def _has_values(state: Any) -> bool:
    plan = getattr(state, "plan", None)
    # Acting by one backup always has values, even over only some of the relevant dimensions.
    has_values = getattr(plan, "has_values", False) or not getattr(plan, "uses_mpc", True)
    return isinstance(state, PaperCPTState) or bool(has_values)


@with_float64
@jax.jit
def _get_sample_states(state: Any) -> Any:
    """States (m, state_dim), with repeats for unused rows."""
    if isinstance(state, PaperCPTState):
        return state.feature_map.wrap(state.feature_map.to_state(state.obs))
    values = state.plan.values
    states = values.subspace.embed(values.samples)
    wrapped = jnp.where(state.model.periodic, wrap_angle(states), states)
    return wrapped[:, : state.model.spec.state_dim]


@with_float64
@jax.jit
def _evaluate_values(state: Any, states: Any) -> Any:
    """GR_v (n,) at states (n, state_dim), with lags of zero."""
    if isinstance(state, PaperCPTState):
        return state.evaluate_values(states)
    subspace = state.plan.values.subspace
    states = jnp.pad(states, ((0, 0), (0, len(subspace.mean_state) - states.shape[1])))
    return state.plan.values.evaluate(subspace.project(states))[GREEDY]
