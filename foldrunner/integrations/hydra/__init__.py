"""The work behind `hydra/launcher=foldrunner`."""
