-- Each plan's expected revenue over the next 180 days. `prediction` is a mean, so it can be summed; `median` cannot.
SELECT
    plan,
    count(*) AS customers,
    round(sum(prediction)) AS expected_revenue,
    round(avg(prediction), 2) AS per_customer
FROM rt_predict('customers', 'sum(orders.price * orders.qty)', horizon := '180 days')
JOIN customers USING (id)
GROUP BY plan
ORDER BY plan;
