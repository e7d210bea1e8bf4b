"""Turns arguments into configs, splits and a task that can be sent. Starts no process."""
