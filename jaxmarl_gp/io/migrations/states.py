"""Format-1 seed files, whose state had the parts `memory` and `policy`, in the current format."""

import dataclasses

import jax
import numpy as np

from jaxmarl_gp.buffer import concatenate, select_rows
from jaxmarl_gp.gp import Posterior, SquaredExponential
from jaxmarl_gp.io.named_arrays import NamedArrays, get_subtree
from jaxmarl_gp.io.record import Record
from jaxmarl_gp.models import Model
from jaxmarl_gp.models.features import FeatureMap
from jaxmarl_gp.models.plain_gp import build_plain_model
from jaxmarl_gp.types import Spec, Transitions

FEATURE_MAP_NAMES = {"periodic": "periodic", "partner": "pair_index", "source": "source_index"}
MLPR_NAMES = {
    "memory.homes": "anchor_states",
    "memory.samples.member": "samples.member",
    "memory.samples.reward": "samples.reward",
    "memory.samples.successor": "samples.next_state",
    "memory.samples.continues": "samples.nonterminal",
    "policy.q": "q",
    "policy.hopeful": "optimistic_q",
    "policy.boxes": "unmerged_regions",
    "policy.regions": "regions",
}
DIL_NAMES = {
    "memory.replay": "replay",
    "memory.values": "next_values",
    "memory.hyper": "hyperparameters",
    "memory.optimiser": "optimizer",
    "policy.centres": "q.inducing",
    "policy.lengthscales": "q.lengthscales",
    "policy.weights": "q.weights",
    "policy.prior": "q.prior_mean",
} | {f"policy.chart.{old}": f"q.feature_map.{new}" for old, new in FEATURE_MAP_NAMES.items()}
PAPER_CPT_NAMES = {
    **{f"memory.{name}": name for name in ("obs", "rewards", "values", "lengthscales")},
    "memory.held": "valid",
    "memory.probed": "probe_counts",
    "policy.models.dynamics.changes": "dynamics",
    "policy.actions": "policy",
} | {f"policy.models.dynamics.chart.{k}": f"feature_map.{v}" for k, v in FEATURE_MAP_NAMES.items()}


def migrate_record(record: Record, arrays: NamedArrays) -> Record:
    """The record with the stored dynamics model, if there is one."""
    if any(".models.dynamics." in name for name in arrays):
        return dataclasses.replace(record, model=MigratedDynamics(arrays))
    return record


def migrate_history(record: Record, arrays: NamedArrays) -> Record:
    """The record with a team's window of trials, which format 1 kept in the state."""
    data, window = record.transitions, get_subtree(arrays, "memory.recent")
    if not (data and window) or len(data.valid) == record.env_steps:
        return record
    new_count = record.env_steps - record.results["env_steps"][-1]
    recent = select_rows(Transitions(**window), window["valid"])
    new_rows = select_rows(data, slice(len(data.valid) - new_count, None))
    return dataclasses.replace(record, transitions=concatenate(recent, new_rows))


def migrate_state(arrays: NamedArrays, spec: Spec) -> NamedArrays:
    """The arrays of the current state. It is absent for `CPT`, which has to plan again."""
    state = _migrate_team(arrays, spec) if "policy.moving" in arrays else _migrate_learner(arrays)
    return {f"state.{name}": array for name, array in state.items()} or {"state": None}


@dataclasses.dataclass(frozen=True)
class MigratedDynamics:
    """The model of a format-1 seed, given all arrays of its file."""

    arrays: NamedArrays = dataclasses.field(repr=False)

    def get_model(self, spec: Spec, agent: int | None = None) -> Model:
        arrays = self.arrays
        spec.get_action_slice(agent or 0)
        if "policy.moving" in arrays:
            if agent is None:
                raise ValueError("each member of a team has its own model: pass `agent`")
            arrays, spec = _select_member(arrays, spec, agent, "newest"), spec.get_agent_spec(agent)
        chart, gps = (
            get_subtree(arrays, f"policy.models.dynamics.{n}") for n in ("chart", "changes")
        )
        kernel = SquaredExponential(gps.pop("kernel.lengthscales"), gps.pop("kernel.variance"))
        posterior = Posterior(kernel, exact="root" not in gps, root=gps.pop("root", None), **gps)
        with jax.enable_x64(True):
            return build_plain_model(
                spec, FeatureMap(*(chart[name] for name in FEATURE_MAP_NAMES)), posterior
            )


def _migrate_learner(arrays: NamedArrays) -> NamedArrays:
    if "memory.homes" in arrays:
        state = _rename(arrays, MLPR_NAMES)
        state["has_optimistic_q"] = np.array("optimistic_q" in state)
        return {"optimistic_q": np.zeros_like(state["q"])} | state
    if "memory.replay.obs" in arrays:
        return _rename(arrays, DIL_NAMES)
    return _rename(arrays, PAPER_CPT_NAMES) if "memory.probed" in arrays else {}


def _migrate_team(arrays: NamedArrays, spec: Spec) -> NamedArrays:
    state: NamedArrays = {}
    agents = range(len(spec.seats))
    for old, new in (("newest", "latest"), ("proven", "best")):
        for agent in agents:
            if not (member := _migrate_learner(_select_member(arrays, spec, agent, old))):
                return {}
            state |= {f"{new}.states.{agent}.{name}": array for name, array in member.items()}
        state[f"{new}.last_trials"] = np.full(len(agents), arrays["memory.updates"])
    statistics = get_subtree(arrays, "memory.standard")
    return state | {
        "best_return": statistics["best_return"],
        "reward_range": np.column_stack([statistics["least"], statistics["most"]]),
        "is_exploring": arrays["policy.moving"],
    }


def _select_member(arrays: NamedArrays, spec: Spec, agent: int, policy: str) -> NamedArrays:
    """One agent's `memory` and `policy`. Agents with equal action bounds shared a stack."""
    slices = map(spec.get_action_slice, range(len(spec.seats)))
    bounds = [(spec.action_low[own], spec.action_high[own]) for own in slices]
    stack = [*dict.fromkeys(bounds)].index(bounds[agent])
    index = bounds[:agent].count(bounds[agent])
    names = {f"memory.members.{stack}": "memory", f"policy.{policy}.{stack}": "policy"}
    return {name: np.asarray(array[index]) for name, array in _rename(arrays, names).items()}


def _rename(arrays: NamedArrays, names: dict[str, str]) -> NamedArrays:
    return {
        f"{new}.{name}".rstrip("."): array
        for old, new in names.items()
        for name, array in get_subtree(arrays, old).items()
    }
