"""The one description of a model: a list of typed blocks, each with its weights, its state and its nodes.

The graph, the torch module, random weights, memory plans and byte counts are all derived from it.
"""
