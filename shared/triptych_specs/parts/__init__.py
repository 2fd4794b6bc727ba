"""Each part of a model, described once. `description.py` says what a description holds."""
