"""The step loop and the offline API. Importing this package does not import torch."""
