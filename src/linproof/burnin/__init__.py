"""Burn-in: running a campaign, storing it, analysing it and reporting on it."""
