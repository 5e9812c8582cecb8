"""Page geometry and the allocator. Integers only."""
