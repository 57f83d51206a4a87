"""Runs the stages of a call in order, once its tables are in the workspace. Start at `predict.py`."""
