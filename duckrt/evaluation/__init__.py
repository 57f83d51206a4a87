"""Backtests: predicts at past anchors, and compares the predictions with the actual values."""
