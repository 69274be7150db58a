"""A module for each weight format, and one more for each Hopper pipeline that reads it."""
