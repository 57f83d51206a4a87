"""Keys, links (foreign keys), time columns and column types: declared, given as arguments, or inferred.

`builder` assembles a call's schema during planning, from names and types alone. `inference` verifies it once the
rows are in the workspace.
"""
