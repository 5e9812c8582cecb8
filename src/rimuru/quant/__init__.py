"""Each codec's description, and the layouts that follow from it. Nothing here imports torch."""
