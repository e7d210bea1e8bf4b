"""Makes tables, statistics, exports and the report from a run's files."""
