"""Measures duckrt against its peers, through the SQL interface alone."""
