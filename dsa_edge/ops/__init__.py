"""The custom operators. Each module has one: its schema, its lowering and its CUDA launcher."""
