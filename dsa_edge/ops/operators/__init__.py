"""The operators. Each has its schema, its lowering to stock ONNX and its CUDA launcher side by side.

In a lowering, `g` adds nodes. There and in a launcher, `t` holds the node's tensors by the schema's names.
"""
