"""Greedy search, beam search and sampling, written once over the three caches."""
