"""Reads the cases, divides them into splits, and audits the splits for leakage."""
