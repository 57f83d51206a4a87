"""The database as a temporal graph: time-ordered node tables, query rows, join paths and column profiles."""
