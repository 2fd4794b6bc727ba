"""Running any of the three implementations on NumPy arrays."""
