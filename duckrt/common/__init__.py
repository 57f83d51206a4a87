"""Utilities that every layer may import: errors, SQL text, timestamps, the workspace and array helpers."""
