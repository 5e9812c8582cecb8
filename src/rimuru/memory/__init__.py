"""Page geometry, the allocator and the memory policies. Integers only."""
