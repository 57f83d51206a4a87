"""Feature attribution: divides the difference between a prediction and its baseline among the source columns."""
