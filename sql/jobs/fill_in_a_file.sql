-- Fill in a column of one CSV file. It has no key, so all its other columns come back.
FROM rt_predict('export', 'amount');
