"""Tables, statistics, exports and the report. Reads the store and nothing else."""
