"""Input drift: statistics of each source column at a fit, and their comparison with the data at a later time."""
