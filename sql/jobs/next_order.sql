-- When is the next order? `probability_defined` is the chance that there is one in the window.
FROM rt_predict('customers', 'min(invoices.ts)', '2011-09-01', horizon := '60 days');
