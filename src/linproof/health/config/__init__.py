"""The changes that bring a node to its policy, and the files that keep it there."""
