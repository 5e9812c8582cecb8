"""The pool's storage and the views over it."""
