"""What became of the original's weights in the port, and which of them bear on a difference."""
