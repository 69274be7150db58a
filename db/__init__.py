"""The database of races, trials and benchmarks."""

__all__: list[str] = []
