"""Gets the user's code and values to a trial, and says what has changed between two calls."""
