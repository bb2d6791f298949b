"""The learner of a model alone, for logs without a reward."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, NoReturn

import jax
import numpy as np
from jax import Array

from jaxmarl_gp.gp.precision import is_traced
from jaxmarl_gp.gp.threads import limit_blas_threads
from jaxmarl_gp.models.identification.ensemble import HORIZON_KNOTS
from jaxmarl_gp.models.identification.gp_term import MAX_CENTERS
from jaxmarl_gp.models.identification.model import IdentifiedModel
from jaxmarl_gp.models.identification.preprocessing import Scaling, get_output_columns, make_series
from jaxmarl_gp.models.identification.selection import (
    LAG_COUNTS,
    MAX_MEMBERS,
    Structure,
    get_max_lags,
    select_models,
)
from jaxmarl_gp.models.identification.state_space import StateSpace
from jaxmarl_gp.models.outliers import mask_outliers
from jaxmarl_gp.protocols import Info, Learner, static, validate_ranges
from jaxmarl_gp.types import Spec, Transitions, validate_integer

MIN_TRANSITIONS = 8

_mask_outliers = jax.jit(mask_outliers, static_argnums=0)


class IdentificationState(NamedTuple):
    """The fields of `IdentifiedModel`, with shapes that do not depend on the data."""

    history_length: np.ndarray  # ()
    member_count: np.ndarray  # ()
    members: StateSpace  # each array stacked (MAX_MEMBERS, ...) and padded with zeros
    member_shapes: StateSpace  # (MAX_MEMBERS, ndim) the shapes without padding
    scaling: Scaling
    is_input_used: np.ndarray
    variance_factors: np.ndarray


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class Identification(Learner):
    """System identification: a model for free runs, with no policy. It ignores rewards.

    Attributes:
        max_history: The maximum number of past steps that predictions may depend on.
        nonlinear: Whether a GP term may be added to the linear model.
    """

    max_history: int = static(9)
    nonlinear: bool = static(True)

    compiles_stages: ClassVar[bool] = True

    def specialize(self, spec: Spec) -> Learner:
        validate_integer("max_history", self.max_history, minimum=0)
        validate_ranges(self, max_history=(0, LAG_COUNTS[-1] - 1))
        return self

    def init(self, spec: Spec, key: Array) -> IdentificationState:
        p, m = len(get_output_columns(spec)), spec.action_dim + len(spec.exogenous)
        n, q = p * get_max_lags(p, self.max_history), len(spec.angles)
        d, c = n + q + m, MAX_CENTERS
        shapes = (n, 1 + d + c), (c, d), (c, d), (q,), (n, n), (p,)
        members = StateSpace(*(np.zeros((MAX_MEMBERS, *shape)) for shape in shapes))
        return IdentificationState(
            history_length=np.zeros((), int),
            member_count=np.zeros((), int),
            members=members._replace(periodic=members.periodic.astype(int)),
            member_shapes=StateSpace(*(np.zeros((MAX_MEMBERS, len(s)), int) for s in shapes)),
            scaling=Scaling(*map(np.zeros, (p, p, m, m, m, m))),
            is_input_used=np.zeros(m, bool),
            variance_factors=np.zeros((len(HORIZON_KNOTS), p)),
        )

    def update(
        self, spec: Spec, state: IdentificationState, data: Transitions, key: Array
    ) -> tuple[IdentificationState, Info]:
        """Select and fit the models on the host, since their structure depends on the data."""
        if is_traced(data):
            raise ValueError("Identification.update cannot run under jit or vmap: use mg.fit")
        if (row_count := int(np.sum(data.valid))) < MIN_TRANSITIONS:
            raise ValueError(
                f"Identification requires at least {MIN_TRANSITIONS} transitions, got {row_count}"
            )
        cleaned = _mask_outliers(spec, data)
        series, scaling = make_series(spec, cleaned)
        exogenous = range(spec.action_dim, series.inputs.shape[1])
        # The matrices are too small for threads. Unstable candidates overflow, and are rejected.
        with limit_blas_threads(), np.errstate(over="ignore", invalid="ignore"):
            best, members, factors, is_input_used = select_models(
                series, exogenous, self.max_history, self.nonlinear
            )
        state = _store_members(self.init(spec, key), members)._replace(
            history_length=np.array(best.lag_count - 1),
            scaling=scaling,
            is_input_used=is_input_used,
            variance_factors=factors,
        )
        info: dict[str, Any] = {
            "history": best.lag_count - 1,
            "structure": best.structure.value,
            "cross_validation_error": best.error,
            "excluded_rows": row_count - np.sum(cleaned.valid),
        }
        return state, jax.tree.map(np.asarray, info)

    def init_carry(self, spec: Spec, state: IdentificationState) -> NoReturn:
        raise ValueError(
            "Identification learns a model and has no policy: use run.model(seed), or fit with a "
            "reward or a set-point to get one"
        )

    def act(self, spec: Spec, state: IdentificationState, *args: Any, **kwargs: Any) -> NoReturn:
        self.init_carry(spec, state)

    def get_model(
        self, spec: Spec, state: IdentificationState, agent: int | None = None
    ) -> IdentifiedModel:
        if agent is not None:
            raise ValueError(f"Identification has one model for all agents, got agent={agent}")
        state = jax.device_get(state)
        members = [_load_member(state, index) for index in range(state.member_count)]
        fields = state.scaling, state.is_input_used, state.variance_factors
        return IdentifiedModel(spec, int(state.history_length), members, *fields)

    def get_labels(self) -> Mapping[str, tuple[str, ...]]:
        return {"structure": tuple(structure.name.lower() for structure in Structure)}


def _store_members(
    state: IdentificationState, members: Sequence[StateSpace]
) -> IdentificationState:
    """Write `members` into the zero arrays of a new state."""
    for index, member in enumerate(members):
        for array, padded, shapes in zip(member, state.members, state.member_shapes, strict=True):
            padded[index][tuple(map(slice, array.shape))], shapes[index] = array, array.shape
    return state._replace(member_count=np.array(len(members)))


def _load_member(state: IdentificationState, index: int) -> StateSpace:
    pairs = zip(state.members, state.member_shapes, strict=True)
    return StateSpace(
        *(padded[index][tuple(map(slice, shapes[index]))] for padded, shapes in pairs)
    )
