"""Asks one question of each frame of a video or a camera."""
