"""Says why memory grew. Pure functions of a timeline."""
