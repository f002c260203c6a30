"""Jetson boards. It knows nothing of models."""
