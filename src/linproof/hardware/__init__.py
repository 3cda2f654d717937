"""A node as an immutable record, read from the live system or from a saved file."""
