"""Jetson boards: their clocks, modes and sensors, the governor and its logs. It knows nothing of models."""
