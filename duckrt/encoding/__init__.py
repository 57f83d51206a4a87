"""Turns features and sampled rows into the cell batches that the transformer reads."""
