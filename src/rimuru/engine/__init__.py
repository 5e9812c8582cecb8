"""The step loop and all that starts it. Importing this package does not import torch."""
