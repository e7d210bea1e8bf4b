"""Measures a trial's memory, and names what makes it grow."""

WATCHER = "foldrunner.memory.watcher:watch_memory"  # what each watched process calls as it starts
