"""Where the scheduler runs."""
