"""Turns a prediction query into label tables, training splits and query rows."""
