"""The gradient index: building, storage and search."""
