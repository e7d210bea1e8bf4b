"""All that runs inside a trial's process. Standard library and cloudpickle only."""
