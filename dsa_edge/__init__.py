"""Sparse INT4 language models for NVIDIA Jetson."""

from dsa_edge.errors import DsaEdgeError
from dsa_edge.runtime.model import Model, load

__all__ = ["DsaEdgeError", "Model", "load"]
