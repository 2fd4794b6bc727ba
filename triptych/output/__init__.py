"""Showing results and progress, in a terminal or a notebook."""
