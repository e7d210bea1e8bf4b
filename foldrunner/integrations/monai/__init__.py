"""A handler for MONAI's and Ignite's engines, and ensembles of a config's folds."""

from foldrunner.integrations.monai.ensemble import FoldEnsemble, load_ensemble
from foldrunner.integrations.monai.handler import TrialHandler

__all__ = ["FoldEnsemble", "TrialHandler", "load_ensemble"]
