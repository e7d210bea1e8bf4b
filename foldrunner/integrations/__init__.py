"""Thin adapters for other libraries. Each is imported by name, and only by those who use it."""
