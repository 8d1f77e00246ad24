"""Results, statistics, limits and baselines: plain data, with no torch."""
