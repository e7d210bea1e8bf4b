"""The user's code and state: what a trial is sent, and what counts as changed."""
