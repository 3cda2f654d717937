"""Distributed LU with partial pivoting, back substitution and HPL's check."""
