"""Verdicts: `compare`, `diff` and `check`, and what they share."""
