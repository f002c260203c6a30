"""Sparse, quantized language models for NVIDIA Jetson."""

import os

# ONNX Runtime reads this when it is imported. Without it, it stores a device ID and may report to its makers.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

from dsa_edge.errors import DsaEdgeError
from dsa_edge.runtime.answer import Answer, Stream
from dsa_edge.runtime.model import Model, load

__all__ = ["Answer", "DsaEdgeError", "Model", "Stream", "load"]
