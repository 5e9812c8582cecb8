"""Running one planned step on the device."""
