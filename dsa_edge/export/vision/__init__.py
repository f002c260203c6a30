"""Exporting a vision encoder, and showing images to calibration and tuning."""
