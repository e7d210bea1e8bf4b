"""Runs trials as SLURM array tasks, each of which runs the scheduler on its node."""
