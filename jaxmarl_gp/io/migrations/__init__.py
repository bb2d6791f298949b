"""The migration from format 1, which named classes by module path, to the current format."""
