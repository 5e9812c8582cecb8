"""The disk tier: a host store that holds only some of the experts, and the lanes over it."""
