"""The bundle format: manifest, weight layout, reading and atomic writing."""
