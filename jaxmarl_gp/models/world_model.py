"""Fitting the GP world model, in stages that are compiled separately.

Only the hyperparameter search depends on the number of rows, in three sizes. The other stages
take one padded buffer, so more data seldom recompiles them.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmarl_gp.action_encoding import decode_action
from jaxmarl_gp.buffer import make_empty
from jaxmarl_gp.control_flow import compute_if, jit_stage, make_zeros
from jaxmarl_gp.gp.fitting import FitSettings, compute_masked_mean_std
from jaxmarl_gp.gp.parameterization import with_euclidean_materns
from jaxmarl_gp.gp.precision import is_traced
from jaxmarl_gp.gp.semiparametric import BLOCK_ROWS, ProductBasis, Regressor, rank_rows
from jaxmarl_gp.model_protocols import Experience
from jaxmarl_gp.models.change_detection import track_changes
from jaxmarl_gp.models.derived import DerivedDimensions
from jaxmarl_gp.models.dynamics import (
    MultiOutputRegressor,
    search_with_history,
)
from jaxmarl_gp.models.features import FeatureMap, get_feature_count, infer_feature_map
from jaxmarl_gp.models.gp_model import Estimates, GPModel, Posteriors, PriorMean
from jaxmarl_gp.models.layout import Layout
from jaxmarl_gp.models.midpoint import fit_midpoint_map
from jaxmarl_gp.models.reward import RewardRegressor
from jaxmarl_gp.models.stops import Stops
from jaxmarl_gp.models.termination import fit_termination
from jaxmarl_gp.models.training_data import (
    TrainingData,
    build_training_data,
    select_dynamics_data,
    select_smooth_data,
)
from jaxmarl_gp.objective import RewardFunction
from jaxmarl_gp.protocols import Info, static
from jaxmarl_gp.types import Spec, Status, Transitions

SEARCH_SIZES = (64, 128, 256)  # rows of a hyperparameter search
SEARCH_GROWTH = 1.25  # the search is repeated when the data has grown by this factor
MAX_CHANGES = 16
REWARD_NOISE_FLOOR = 1e-11


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class GPWorldModel:
    """The default `WorldModel`. `CPT` documents its settings."""

    kernel: Any = None
    prior_mean: PriorMean | None = static(None)
    reward: RewardFunction | None = static(None)
    setpoints: tuple[int, ...] = static(())
    support: int = static(128)
    sparsity: float = static(1.0)
    warp: bool = static(True)
    tracking: bool = static(True)
    history: int | None = static(None)
    observe_actions: bool = static(False)

    def init(self, spec: Spec) -> GPModel:
        layout = Layout(spec, self.history, self.observe_actions and spec.companion_dim > 0)
        # Near an optimum, costs differ by a tiny fraction of those in a trial that diverged.
        settings = dataclasses.replace(self._settings, noise_floor=REWARD_NOISE_FLOOR)
        reward = RewardRegressor(spec, layout.reward_input_dim, self.support, settings, self.warp)
        zero = jnp.array(0)
        feature_map = infer_feature_map(spec, jnp.zeros((1, spec.state_dim)), jnp.ones(1, bool))
        dynamics, companions = self._build_regressors(layout, feature_map)
        model = GPModel(
            layout=layout,
            reward_regressor=None if self.reward else reward,
            prior_mean=self.prior_mean,
            setpoints=self.setpoints,
            row_count=zero,
            change_rows=jnp.zeros(MAX_CHANGES, int),
            companion_first_rows=jnp.zeros(len(spec.companion_seats), int),
            estimates=Estimates(
                row_count=zero,
                feature_map=feature_map,
                midpoint_map=jnp.eye(spec.state_dim),
                history_length=zero,
                derived=DerivedDimensions.init(spec.state_dim, get_feature_count(spec)),
                stops=Stops.init(spec.state_dim),
                dynamics=dynamics.init(spec.state_dim),
                reward=None if self.reward else reward.init(),
                companions=companions.init(len(layout.companion_index))
                if layout.observe_actions
                else None,
            ),
            posteriors=None,
        )
        data = make_empty(spec, BLOCK_ROWS * -(-self.support // BLOCK_ROWS), layout.observe_actions)
        rows = jax.eval_shape(build_training_data, model, data)
        posteriors = make_zeros(self._condition, model, data, rows)
        return dataclasses.replace(model, posteriors=posteriors)

    def fit(self, previous: GPModel, data: Transitions, key: Array) -> tuple[GPModel, Info]:
        model, is_due, info = self._detect_changes(previous, data)
        rows, subsample, stops = self._prepare(model, data)
        estimates, row_count = model.estimates, model.row_count
        if is_traced(is_due):
            size_index = jnp.sum(row_count > np.array(SEARCH_SIZES[:-1]))
            for index, size in enumerate(n for n in SEARCH_SIZES if n <= len(data.valid)):
                search = functools.partial(self._search, model, subsample, stops, size)
                estimates = compute_if(is_due & (size_index == index), search, estimates)
        elif is_due:
            size = next((n for n in SEARCH_SIZES if n >= row_count), SEARCH_SIZES[-1])
            estimates = self._search(model, subsample, stops, size)
        model = dataclasses.replace(model, estimates=estimates)
        model = dataclasses.replace(model, posteriors=self._condition(model, data, rows))
        return model, info | _diagnose(model)

    def restrict_to(self, model: GPModel, data: Transitions, is_relevant: Array) -> GPModel:
        """The model in which the relevant state dimensions (d,) depend on no other dimension."""
        model = dataclasses.replace(model, posteriors=None)
        rows, subsample, _ = self._prepare(model, data)
        estimates = self._search_relevant(model, subsample, is_relevant)
        model = dataclasses.replace(model, estimates=estimates)
        return dataclasses.replace(model, posteriors=self._condition(model, data, rows))

    def restore(self, model: GPModel, data: Transitions) -> GPModel:
        """The model with its posteriors, from the very data that it was fitted to."""
        posteriors = self._condition(model, data, self._prepare(model, data)[0])
        return dataclasses.replace(model, posteriors=posteriors)

    @property
    def _settings(self) -> FitSettings:
        return FitSettings(sparsity=self.sparsity, noise_floor=1e-7, tolerance=0.1, max_steps=40)

    def _build_regressors(
        self, layout: Layout, feature_map: FeatureMap
    ) -> tuple[MultiOutputRegressor, ...]:
        """Those of the dynamics and of the companions' policies."""

        def build(basis: ProductBasis, kernel: Any, rejects_impacts: bool) -> MultiOutputRegressor:
            product_count, size = basis.first.shape
            gp = Regressor(size, np.eye(size + product_count), self.support, self._settings, kernel)
            return MultiOutputRegressor(gp, basis, rejects_impacts)

        # An actuator's effect turns with the joints, so the basis has actions times sines.
        (features, actions), eye = layout.product_indices, jnp.eye(len(layout.input_lags))
        is_sine = feature_map.get_sine_features()[0][features]
        basis = ProductBasis(is_sine[:, None] * eye[features], eye[actions])
        return (
            build(basis, with_euclidean_materns(self.kernel), True),
            build(ProductBasis.linear(get_feature_count(layout.spec)), None, False),
        )

    @jit_stage()
    def _detect_changes(self, previous: GPModel, data: Transitions) -> tuple[GPModel, Array, Info]:
        """The model before fitting, whether a search is due, and the diagnostics of tracking."""
        row_count = jnp.max((1 + jnp.arange(len(data.valid))) * data.valid)
        model = dataclasses.replace(previous, row_count=row_count, posteriors=None)
        is_due = row_count >= SEARCH_GROWTH * previous.estimates.row_count
        info: Info = {}
        if self.tracking:
            model, info = track_changes(previous, model, data)
            is_due |= info["change_noticed"]
        feature_map = infer_feature_map(model.spec, data.obs, data.valid)
        is_due |= (feature_map.pair_index != model.feature_map.pair_index).any()
        if model.estimates.reward is not None:  # a sparse reward has just been found
            is_constant = model.estimates.reward.gp.std[-1] == 0
            is_due |= is_constant & (
                compute_masked_mean_std(data.reward, data.valid & ~data.terminated)[1] > 0
            )
        estimates = model.estimates._replace(feature_map=feature_map)
        return dataclasses.replace(model, estimates=estimates), is_due, info

    @jit_stage()
    def _prepare(
        self, model: GPModel, data: Transitions
    ) -> tuple[TrainingData, TrainingData, Stops]:
        """All rows, those for the search in order of priority, and the compliant stops."""
        rows = build_training_data(model, data)
        columns = jnp.column_stack([rows.dynamics.x, rows.reward.reward])
        order = rank_rows(columns, data.valid, SEARCH_SIZES[-1])
        # A subsample could miss their few impacts.
        mask, periodic = rows.dynamics.mask[:, 0], model.feature_map.periodic
        x = rows.dynamics.x * ~model.layout.is_lagged_change  # these would predict a long contact
        stops = Stops.fit_compliant(x, rows.state, rows.delta, mask, periodic)
        return rows, jax.tree.map(lambda leaf: leaf[order], rows), stops

    @jit_stage(4)
    def _search(self, model: GPModel, rows: TrainingData, compliant: Stops, size: int) -> Estimates:
        rows, previous = jax.tree.map(lambda leaf: leaf[:size], rows), model.estimates
        dynamics, companions = self._build_regressors(model.layout, model.feature_map)
        x, mask = rows.dynamics.x, rows.dynamics.mask[:, 0]
        stops = Stops.fit(x, rows.state, rows.delta, mask, model.feature_map.periodic).merge(
            compliant
        )
        derived = previous.derived and DerivedDimensions.fit(
            model.feature_map, rows.reward.next_features, x, rows.delta, mask
        )
        midpoint_map = fit_midpoint_map(model.feature_map, rows.state, rows.delta, x, mask)
        previous = previous._replace(midpoint_map=midpoint_map, derived=derived, stops=stops)
        data, is_sine = select_smooth_data(rows, previous), model.feature_map.get_sine_features()[0]
        estimate, history_length = search_with_history(
            dynamics, data, rows.step, model.layout.input_lags, previous.dynamics
        )
        return previous._replace(
            row_count=model.row_count,
            history_length=history_length,
            dynamics=estimate,
            reward=regressor.search(rows.reward, previous.reward, is_sine)
            if (regressor := model.reward_regressor) and previous.reward
            else None,
            companions=rows.companions
            and previous.companions
            and companions.search(rows.companions, previous.companions),
        )

    @jit_stage()
    def _search_relevant(self, model: GPModel, rows: TrainingData, is_relevant: Array) -> Estimates:
        data, estimates = select_dynamics_data(model, rows), model.estimates
        inputs = is_relevant[model.feature_map.source_index]
        inputs = jnp.pad(inputs, (0, data.x.shape[1] - len(inputs)), constant_values=True)
        regressor = self._build_regressors(model.layout, model.feature_map)[0]
        outputs = is_relevant & model.has_new_estimates
        dynamics = regressor.restrict_inputs(estimates.dynamics, data, inputs, outputs)
        return estimates._replace(dynamics=dynamics)

    @jit_stage()
    def _condition(self, model: GPModel, data: Transitions, rows: TrainingData) -> Posteriors:
        dynamics, companions = self._build_regressors(model.layout, model.feature_map)
        estimates, regressor = model.estimates, model.reward_regressor
        posteriors = Posteriors(
            dynamics=dynamics.condition(estimates.dynamics, select_dynamics_data(model, rows)),
            output_dims=jnp.arange(model.spec.state_dim),
            reward=regressor.condition(estimates.reward, rows.reward)
            if regressor and estimates.reward
            else None,
            companions=rows.companions
            and estimates.companions
            and companions.condition(estimates.companions, rows.companions),
            termination=None,
            clearances=estimates.stops.compute_clearances(rows.state, data.reward, data.valid),
        )
        if not model.spec.terminates:
            return posteriors
        fitted = dataclasses.replace(model, posteriors=posteriors)
        steps = Experience.from_transitions(fitted, data)
        if self.reward is None:
            expected = jax.lax.map(
                lambda row: fitted.predict_reward(*row),
                (steps.state, steps.action, steps.next_state),
                batch_size=BLOCK_ROWS,
            )
        else:
            actions = decode_action(model.spec, steps.action)
            expected = jax.vmap(self.reward)(data.obs, actions, data.next_obs).reshape(-1)
        features = rows.reward.next_features, rows.reward.features
        termination = fit_termination(*features, data.reward - expected, steps)
        return posteriors._replace(termination=termination)


@jit_stage()
def _diagnose(model: GPModel) -> Info:
    parts = model.posteriors.dynamics, model.posteriors.reward, model.posteriors.companions
    weights = [(part.gp if hasattr(part, "gp") else part.gps).weights for part in parts if part]
    is_finite = jnp.array([jnp.isfinite(leaf).all() for leaf in weights]).all()
    return {
        "history": model.history_length,
        "status": jnp.where(is_finite, Status.OK, Status.FIT_FAILED),
    }
