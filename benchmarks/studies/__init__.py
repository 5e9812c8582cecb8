"""Comparisons of the memory policies, each made of several runs of `rimuru bench`."""
