"""Scores external sets with the trained trials of a run."""
