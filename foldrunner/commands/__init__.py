"""Runs any program as a task, and reads its metrics from its output."""
