"""Choosing sizes, grid and binding for a run, and checking that it can work."""
