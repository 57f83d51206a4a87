"""Target leakage detection: finds tables and columns that were computed from rows later than their own timestamp."""
