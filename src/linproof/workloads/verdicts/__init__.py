"""Judging measurements for `bench`, `check` and `burn`: each figure against its floors, and one finding a fault."""
