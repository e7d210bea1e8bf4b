"""The `foldrunner` command."""
