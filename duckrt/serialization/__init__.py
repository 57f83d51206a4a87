"""The stored model format: the table that rt_fit writes and `fitted` reads. Reading one never runs code."""
