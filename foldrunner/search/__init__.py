"""Chooses among configs: search, pruning, nesting and the refit.

`source.py` reads and writes the run folder, and leaves every decision to the pure function in `decide.py`.
"""
