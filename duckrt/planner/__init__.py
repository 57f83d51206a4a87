"""Translates a call's arguments and the catalog into a CallPlan and one SELECT. Imports no torch."""
