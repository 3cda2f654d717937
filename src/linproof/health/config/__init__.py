"""Changing a node to match its policy, and writing the files that keep it so."""
