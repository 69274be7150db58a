"""From a request to its results: a session, and the tuning or benchmark of each problem."""
