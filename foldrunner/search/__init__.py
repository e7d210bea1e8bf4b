"""Choosing among configs: search, pruning, nesting and the refit, as decisions on plain values."""
