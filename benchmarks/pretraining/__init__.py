"""Commands that measure what the built-in model contributes."""
