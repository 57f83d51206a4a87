"""Semi-join reduction: with a stored model and few query rows, transfer only the rows that the predictions depend on.

`requests` selects the tables whose transfer the statement defers, `channel` carries row requests from the worker thread
to the statement, `partial_tables` collects the rows, and `dependencies` decides which rows are required.
"""
