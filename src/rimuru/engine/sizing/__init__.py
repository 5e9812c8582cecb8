"""How much memory everything gets."""
