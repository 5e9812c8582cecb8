"""What each kind of block is made of: its weights, its caches and its cost. No tensors."""
