"""Runs trials in fresh processes and keeps their files. It imports no other package of foldrunner."""
