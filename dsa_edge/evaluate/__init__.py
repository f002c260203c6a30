"""Measurement of quality and speed."""
