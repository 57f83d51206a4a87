-- Weekly demand by product and country, eight weeks out, from one flat file.
FROM rt_predict('sales.(stock_code, country)', 'sum(sales.quantity)', '2011-09-01', horizon := '7 days', steps := 8);
