"""The ways to run a bundle's graph, behind one protocol."""
