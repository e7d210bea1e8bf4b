"""Data lists, cases, splits and the leakage audit."""
