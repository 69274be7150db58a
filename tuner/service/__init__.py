"""Tuning for a team: `tilefit serve` and Ray actors, which draw on the database's queue."""
