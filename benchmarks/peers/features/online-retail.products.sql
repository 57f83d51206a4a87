-- For product-sales. Written for this project by a language model, not by an expert.
WITH daily AS (
    -- A day is filed under its end, so that it is never read before it is over.
    SELECT stock_code, date_trunc('day', ts) + INTERVAL 1 DAY AS ended, sum(quantity * unit_price) AS revenue,
           sum(quantity) AS units, count(*) AS orders, count(DISTINCT customer_id) AS buyers
    FROM invoice_lines WHERE quantity > 0 AND unit_price > 0 GROUP BY stock_code, ended
), past AS (
    SELECT id, daily.*, date_diff('day', ended, time) AS ago
    FROM asked JOIN daily ON stock_code = entity AND ended <= time AND ended > time - INTERVAL 84 DAY
), sales AS (
    SELECT id, min(ago) AS recency, sum(revenue) AS revenue_84,
           sum(revenue * (ago < 3)::INT) AS revenue_3, sum(revenue * (ago < 7)::INT) AS revenue_7,
           sum(revenue * (ago < 14)::INT) AS revenue_14, sum(revenue * (ago < 28)::INT) AS revenue_28,
           sum(orders * (ago < 7)::INT) AS orders_7, sum(orders * (ago < 28)::INT) AS orders_28,
           sum(buyers * (ago < 14)::INT) AS buyers_14, count(*) FILTER (ago < 28) AS selling_days_28,
           median(revenue) FILTER (ago < 28) AS usual_day, max(revenue) FILTER (ago < 28) AS best_day,
           usual_day * selling_days_28 AS steady_revenue, revenue_14 / nullif(revenue_28, 0) AS trend,
           revenue_28 / revenue_84 AS long_trend, revenue_84 / sum(units) AS price,
           arg_min(revenue / units, ago) / price AS price_change
    FROM past GROUP BY id
)
SELECT asked.id, date_diff('day', first_seen, time) AS age, description ILIKE '%christmas%' AS christmas,
       sales.* EXCLUDE (id)
FROM asked JOIN products ON stock_code = entity LEFT JOIN sales ON sales.id = asked.id
