-- Twelve monthly churn scores, each as it would have been given then.
FROM rt_predict('customers', 'count(invoices.*) = 0', horizon := '30 days',
    anchor := generate_series(TIMESTAMP '2011-01-07', TIMESTAMP '2011-12-07', INTERVAL 1 MONTH));
