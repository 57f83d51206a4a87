"""Scores a large database in partitions, on Ray."""
