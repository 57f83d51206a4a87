"""Support code for the benchmark commands: tasks, protocols, metrics and costs."""
