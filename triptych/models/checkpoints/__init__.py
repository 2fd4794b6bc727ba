"""Reading checkpoints, ours and other people's, and writing our own."""
