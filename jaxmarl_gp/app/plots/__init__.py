"""Plots of results, episodes and models. Each is a matplotlib figure that needs no display."""

from jaxmarl_gp.app.plots.companions import companion_policy
from jaxmarl_gp.app.plots.gridworld import maze
from jaxmarl_gp.app.plots.learning_curves import learning_curves
from jaxmarl_gp.app.plots.models import calibration, gp_slice, length_scales, model_slices, rollout
from jaxmarl_gp.app.plots.multi_cart_pole import cart_animation, forces, pole_trajectories, speeds
from jaxmarl_gp.app.plots.value_function import sample_sets, value_and_policy

__all__ = [
    "calibration",
    "cart_animation",
    "companion_policy",
    "forces",
    "gp_slice",
    "learning_curves",
    "length_scales",
    "maze",
    "model_slices",
    "pole_trajectories",
    "rollout",
    "sample_sets",
    "speeds",
    "value_and_policy",
]
