"""Benchmarks against the peers. Run them from a checkout: `make bench`."""
