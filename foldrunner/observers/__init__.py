"""What is told of a run's events, and never asked: the terminal's display, and trackers."""
