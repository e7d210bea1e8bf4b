"""Sends a run to TensorBoard or MLflow."""
