"""Pretraining: generate databases, mine prediction queries, encode them as examples, and train the transformer."""
