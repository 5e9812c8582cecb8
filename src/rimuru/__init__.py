"""Rimuru serves Mixture-of-Experts models on GPUs that are too small for them."""
