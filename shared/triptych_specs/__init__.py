"""What the three implementations have in common: specifications, and none of the mathematics."""
