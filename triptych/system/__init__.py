"""This machine and its files: what it has, and reading and writing without loss."""
