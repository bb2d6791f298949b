"""An estimate of unmeasured loads, which removes the offset from tracking a set-point."""

import jax.numpy as jnp
from jax import Array

from jaxmarl_gp.model_protocols import FittedModel

MIN_GAIN, MAX_GAIN = 0.1, 0.7
GAIN_THRESHOLD = 16.0  # in variances of the prediction


def update_disturbance(
    model: FittedModel, disturbance: Array, state: Array, action: Array, next_state: Array
) -> Array:
    """Filter the model's one-step errors (z,).

    The gain is low for errors within the noise, and high for errors that the model cannot explain.
    """
    prediction = model.predict(state, action)
    innovation = model.subtract(next_state, prediction.mean) - disturbance
    variance = prediction.epistemic_variance + prediction.noise_variance
    unexplained = innovation**2 / (innovation**2 + GAIN_THRESHOLD * variance + 1e-300)
    gain = MIN_GAIN + (MAX_GAIN - MIN_GAIN) * unexplained
    return disturbance + jnp.where(prediction.noise_variance > 0, gain * innovation, 0.0)
