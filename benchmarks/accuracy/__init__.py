"""Commands that measure accuracy and correctness."""
