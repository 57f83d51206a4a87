"""Other systems. Each runs as a script in an environment of its own, because their pins conflict."""
