"""Tables and statistics. Reads the store and nothing else."""
