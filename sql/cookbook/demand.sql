-- Units of each product in each of the next two fortnights. Stock of `upper` is enough 19 times in 20.
SELECT name, step AS fortnight, round(prediction, 1) AS expected_units, upper AS units_to_stock
FROM rt_predict('products', 'sum(orders.qty)', horizon := '14 days', steps := 2, level := 0.9)
JOIN products USING (id)
ORDER BY id, step;
