"""Starts, watches and ends attempts. Placement and recovery are pure functions of plain values."""
