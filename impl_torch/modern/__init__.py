"""What has changed since 2017: one idea a file, each with its equation and its source.

Start at `layer.py`, which puts them together.
"""
