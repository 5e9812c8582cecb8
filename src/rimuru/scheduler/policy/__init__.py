"""How the pool is shared between experts and requests, and the cost model that decides it."""
