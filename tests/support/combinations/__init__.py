"""For `tests/test_combinations.py`."""
