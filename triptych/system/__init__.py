"""This machine: its hardware, its terminal, and reading and writing files without loss."""
