"""The kinds of block, one in each module."""
