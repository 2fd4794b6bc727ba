"""Running any of the three implementations on NumPy arrays, and judging what comes out."""
