"""Estimators: they fit on labeled rows, and turn the transformer's outputs into predictions."""
