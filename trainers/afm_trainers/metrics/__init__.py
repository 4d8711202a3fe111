"""Sends each training step's metrics to the store, TensorBoard and MLflow."""
