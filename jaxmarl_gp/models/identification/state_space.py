"""A state-space model whose increment is linear plus a GP, and its extended Kalman filter."""

from typing import NamedTuple

import numpy as np

MAX_STATE = 1e6  # in standard deviations; clipping keeps the free run of an unstable model finite
BLOCK_STEPS = 256  # linearized at once, which bounds memory


class StateSpace(NamedTuple):
    """x' = x + weights · [1, z, k(z, centers)] + process noise, and y = x[:p] + sensor noise.

    The n states are the p outputs, then latent states. The d regressors z are the states, with
    sines in place of periodic ones, then the cosines of those, then the inputs.
    """

    weights: np.ndarray  # (n, 1 + d + c)
    centers: np.ndarray  # (c, d) the GP's inducing points; c = 0 in a linear model
    precisions: np.ndarray  # (c, d) inverse squared lengthscales; 0 excludes a regressor
    periodic: np.ndarray  # (q,) indices of the outputs that are unwrapped angles
    process_covariance: np.ndarray  # (n, n)
    sensor_variance: np.ndarray  # (p,)

    @property
    def order(self) -> int:
        return len(self.weights)

    @property
    def output_dim(self) -> int:
        return len(self.sensor_variance)

    def compute_kernel(self, z: np.ndarray) -> np.ndarray:
        """The squared-exponential kernel (..., c) between regressors (..., d) and the centers."""
        scaled = self.precisions * self.centers
        offset = (scaled * self.centers).sum(1)
        return np.exp(z @ scaled.T - 0.5 * ((z * z) @ self.precisions.T + offset))

    def compute_features(self, states: np.ndarray, inputs: np.ndarray) -> np.ndarray:
        """The features (..., 1 + d + c) of states (..., n) and inputs (..., m)."""
        z = compute_regressors(states, inputs, self.periodic)
        return np.concatenate([np.ones((*z.shape[:-1], 1)), z, self.compute_kernel(z)], axis=-1)

    def step(self, states: np.ndarray, inputs: np.ndarray) -> np.ndarray:
        """The mean next states (..., n)."""
        z = compute_regressors(states, inputs, self.periodic)
        if len(self.centers):
            z = np.concatenate([z, self.compute_kernel(z)], axis=-1)
        increment = self.weights[:, 0] + z @ self.weights[:, 1:].T
        return np.minimum(np.maximum(states + increment, -MAX_STATE), MAX_STATE)

    def linearize(self, states: np.ndarray, inputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The Jacobians of `step` with respect to states (..., n, n) and inputs (..., n, m)."""
        z = compute_regressors(states, inputs, self.periodic)
        n, d, first_input = self.order, z.shape[-1], self.order + len(self.periodic)
        linear, gp_weights = self.weights[:, 1 : 1 + d], self.weights[:, 1 + d :]
        kernel, shape = self.compute_kernel(z), (*z.shape[:-1], n, d)
        slopes = (gp_weights.T[:, :, None] * self.precisions[:, None]).reshape(-1, n * d)
        jacobian = linear + (kernel @ (slopes * np.tile(self.centers, n))).reshape(shape)
        jacobian -= (kernel @ slopes).reshape(shape) * z[..., None, :]
        angles = states[..., None, self.periodic]
        jacobian[..., self.periodic] *= np.cos(angles)
        jacobian[..., self.periodic] -= jacobian[..., n:first_input] * np.sin(angles)
        return np.eye(n) + jacobian[..., :n], jacobian[..., first_input:]

    def simulate(self, initial_states: np.ndarray, inputs: np.ndarray) -> np.ndarray:
        """The states (t, b, n) at which inputs (t, b, m) apply, from initial states (b, n)."""
        states = np.empty((len(inputs), *initial_states.shape))
        states[0] = initial_states
        for t in range(len(inputs) - 1):
            states[t + 1] = self.step(states[t], inputs[t])
        return states

    def filter(
        self, outputs: np.ndarray, inputs: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Run the extended Kalman filter over outputs (t, b, p) and inputs (t, b, m).

        Returns:
            The means (b, n) and covariances (b, n, n) of the last states, and the negative log
            likelihood of each row (t, b) up to a constant; 0 for the first row.
        """
        p, latent_dim = self.output_dim, self.order - self.output_dim
        mean = np.pad(outputs[0], ((0, 0), (0, latent_dim)))
        covariance = np.diag(np.r_[self.sensor_variance, np.ones(latent_dim)])
        covariance = np.tile(covariance, (len(mean), 1, 1))
        losses = np.zeros(outputs.shape[:2])
        for t in range(1, len(outputs)):
            transition, _ = self.linearize(mean, inputs[t - 1])
            mean = self.step(mean, inputs[t - 1])
            covariance = transition @ covariance @ transition.mT + self.process_covariance
            innovation = (outputs[t] - mean[:, :p])[..., None]
            total = covariance[:, :p, :p] + np.diag(self.sensor_variance)
            precision = np.linalg.inv(total * (1 + 1e-12 * np.eye(p)))
            gain = covariance[..., :p] @ precision
            mean = mean + (gain @ innovation)[..., 0]
            # The Joseph form stays positive semidefinite when the noise is tiny.
            residual = np.eye(self.order) - gain @ np.eye(p, self.order)
            covariance = residual @ covariance @ residual.mT + gain * self.sensor_variance @ gain.mT
            distance = (innovation.mT @ precision @ innovation)[:, 0, 0]
            losses[t] = 0.5 * (distance - np.linalg.slogdet(precision)[1])
        return mean, covariance, losses

    def propagate_covariance(
        self, covariance: np.ndarray, states: np.ndarray, inputs: np.ndarray
    ) -> np.ndarray:
        """The outputs' covariances (t, b, p, p) along `simulate`, from the state's (b, n, n)."""
        p = self.output_dim
        result = np.empty((*states.shape[:2], p, p))
        for start in range(0, len(states), BLOCK_STEPS):
            block = slice(start, start + BLOCK_STEPS)
            for t, transition in enumerate(self.linearize(states[block], inputs[block])[0], start):
                result[t] = covariance[:, :p, :p]
                covariance = transition @ covariance @ transition.mT + self.process_covariance
                if covariance.max() > MAX_STATE**2:
                    peak = covariance.max((1, 2), keepdims=True)
                    covariance *= MAX_STATE**2 / np.maximum(peak, MAX_STATE**2)
        return result + np.diag(self.sensor_variance)


def compute_regressors(states: np.ndarray, inputs: np.ndarray, periodic: np.ndarray) -> np.ndarray:
    """The regressors z (..., d) of `StateSpace`."""
    if not len(periodic):
        return np.concatenate([states, inputs], axis=-1)
    z = np.concatenate([states, np.cos(states[..., periodic]), inputs], axis=-1)
    z[..., periodic] = np.sin(states[..., periodic])
    return z
