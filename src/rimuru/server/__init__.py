"""The HTTP front end. It touches no tensors."""
