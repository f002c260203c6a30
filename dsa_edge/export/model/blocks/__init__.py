"""The torch module of each kind of block, with the same file name and class name as its description."""
