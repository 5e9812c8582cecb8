"""Models of real shapes with generated weights, for benchmarks."""
