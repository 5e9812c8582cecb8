"""`rimuru plan`: what a model would need and how fast it would run, from its config. Needs no torch."""
