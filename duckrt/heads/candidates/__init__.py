"""Multiclass and ranking estimation: generate candidates for each row, then rerank the (row, candidate) pairs."""
