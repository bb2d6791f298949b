"""Learned models of dynamics, rewards, terminations and companions."""

from jaxmarl_gp.model_protocols import FittedModel, History, Prediction, WorldModel
from jaxmarl_gp.models.user_model import Model
from jaxmarl_gp.models.world_model import GPWorldModel

__all__ = ["FittedModel", "GPWorldModel", "History", "Model", "Prediction", "WorldModel"]
