"""Keeps Python's garbage collector from pausing steps."""

import gc

# A step of a thousand requests makes and drops a few thousand objects. At the default of 700 they reach the
# oldest generation, and every thirtieth step then waits for a walk over all the cached prefixes.
_NEW_OBJECTS = 10_000


def calm_collector() -> None:
    """For a process of our own, once it has loaded. What it has imported is never walked again."""
    gc.freeze()
    gc.set_threshold(_NEW_OBJECTS)
