"""What one call has to run, and the executor that runs it on this machine."""
