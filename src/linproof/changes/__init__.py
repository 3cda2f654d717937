"""Telling a real change in speed from scatter, and finding what it went with. `compare` and `report` share this."""
