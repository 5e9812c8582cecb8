"""The live view at `/`."""
