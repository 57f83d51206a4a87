"""Features of each entity's own series of past windows: its level, its seasons and its known covariates."""
