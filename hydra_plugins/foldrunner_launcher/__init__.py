"""Provides `hydra/launcher=foldrunner`. Every Hydra app runs these modules as it starts, so they import little."""
