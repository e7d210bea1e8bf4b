"""Every patch of state that a trial's code can see. docs/architecture.md lists them.

Code must behave under a hook as it does alone, and tests/worker/test_hooks.py holds each against the plain object.
"""
