"""The vision encoder's operators, its inputs and its part of the graph."""
