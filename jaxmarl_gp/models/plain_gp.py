"""GR_f as plain GPs without a linear part, as `PaperCPT` and runs of format 1 hold it."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxmarl_gp.gp import Posterior
from jaxmarl_gp.gp.semiparametric import ProductBasis, SemiparametricPosterior
from jaxmarl_gp.models.dynamics import MultiOutputPosterior
from jaxmarl_gp.models.features import FeatureMap
from jaxmarl_gp.models.gp_model import Estimates, GPModel, Posteriors
from jaxmarl_gp.models.layout import Layout
from jaxmarl_gp.models.stops import Stops
from jaxmarl_gp.models.user_model import Model
from jaxmarl_gp.types import Spec


def build_plain_inputs(feature_map: FeatureMap, states: Array, actions: Array) -> Array:
    """Inputs (n, f + a + 1) from states (n, d) and action features (n, a), in regime 0."""
    return jnp.column_stack([feature_map.to_features(states), actions, jnp.zeros(len(states))])


@jax.jit(static_argnums=0)
def build_plain_model(spec: Spec, feature_map: FeatureMap, gps: Posterior) -> Model:
    """The model whose state changes are the stacked (d,) GPs over `build_plain_inputs`."""
    basis, zero = ProductBasis.linear(gps.inputs.shape[-1]), jnp.array(0)
    dynamics = MultiOutputPosterior.from_gps(jax.lax.map(_convert, gps), basis)
    # The other fields serve only fitting, rewards and companions.
    estimates: Any = dict.fromkeys(Estimates._fields)
    posteriors: Any = dict.fromkeys(Posteriors._fields)
    estimates |= {"feature_map": feature_map, "history_length": zero}
    estimates |= {"stops": Stops.init(spec.state_dim), "midpoint_map": jnp.eye(spec.state_dim)}
    posteriors |= {"dynamics": dynamics, "output_dims": jnp.arange(spec.state_dim)}
    fitted = GPModel(
        layout=Layout(spec, history=0, observe_actions=False),
        row_count=zero,
        change_rows=zero,
        companion_first_rows=zero,
        estimates=Estimates(**estimates),
        posteriors=Posteriors(**posteriors),
    )
    return Model(fitted)


def _convert(gp: Posterior) -> SemiparametricPosterior:
    """The same posterior, with basis weights that are certain to be zero."""
    weights = jnp.pad(gp.weights, (gp.inputs.shape[1] + 1, 0))
    return SemiparametricPosterior(
        kernel=gp.kernel,
        inducing=gp.inputs,
        basis_mean=jnp.zeros(gp.inputs.shape[1]),
        prior_mean=gp.prior_mean,
        weights=weights,
        noise_variance=gp.noise_variance,
        inducing_root=gp.restore_root().root,
        weight_root=jnp.zeros((len(weights), 1)),
    )
