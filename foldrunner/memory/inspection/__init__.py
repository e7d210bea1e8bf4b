"""Finds, from inside a trial's process, what holds the memory that grew."""
