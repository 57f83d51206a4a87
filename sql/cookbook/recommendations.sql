-- For each recent buyer, the three likeliest products among those that they have never ordered.
SELECT top.id AS customer_id, list(name ORDER BY rank)[:3] AS suggestions
FROM rt_predict('customers', 'list(orders.product_id)', horizon := '30 days', active := '30 days', k := 20) top
JOIN products ON products.id = top.prediction
ANTI JOIN orders ON orders.customer_id = top.id AND orders.product_id = top.prediction
GROUP BY top.id
ORDER BY top.id;
