"""The trace of a run: its ranks' timelines as a file for Perfetto, and their summary."""
