"""The run folder: the only code that knows its paths and formats. Standard library only."""
