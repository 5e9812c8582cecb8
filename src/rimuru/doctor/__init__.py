"""The checks of `rimuru doctor`."""
