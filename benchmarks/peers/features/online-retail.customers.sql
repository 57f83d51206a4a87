-- For customer-churn and customer-spend. Written for this project by a language model, not by an expert.
WITH baskets AS (
    SELECT customer_id, ts, sum(quantity * unit_price) AS amount, count(*) AS lines, avg(unit_price) AS price,
           quantity > 0 AS bought
    FROM invoice_lines GROUP BY customer_id, ts, bought
), past AS (
    SELECT id, baskets.*, epoch(time - ts) / 86400 AS ago FROM asked JOIN baskets ON customer_id = entity AND ts <= time
), purchases AS (
    SELECT id, min(ago) AS recency, max(ago) AS tenure, count(*) AS orders, count(DISTINCT ts::DATE) AS days,
           (tenure - recency) / nullif(days - 1, 0) AS gap, recency / gap AS overdue,
           count(DISTINCT floor(ago / 30)) / (floor(tenure / 30) + 1) AS active_share, days / (tenure + 30) AS rate,
           count(*) FILTER (ago < 30) AS orders_30, count(*) FILTER (ago < 90) AS orders_90,
           sum(amount * (ago < 30)::INT) AS spend_30, sum(amount * (ago >= 30 AND ago < 60)::INT) AS spend_30_to_60,
           sum(amount * (ago < 90)::INT) AS spend_90, sum(amount) / (tenure + 30) AS spend_per_day,
           sum(amount * exp(-ago / 60)) AS recent_spend, arg_min(amount, ago) AS last_amount,
           median(amount) AS usual_amount, max(amount) AS largest_amount, avg(lines) AS lines, avg(price) AS price
    FROM past WHERE bought GROUP BY id
), cancellations AS (
    SELECT id, count(*) AS cancelled, -sum(amount) AS refunded, min(ago) AS days_since_cancelling
    FROM past WHERE NOT bought GROUP BY id
)
SELECT asked.id, country = 'United Kingdom' AS domestic, purchases.* EXCLUDE (id), cancellations.* EXCLUDE (id)
FROM asked JOIN customers ON customer_id = entity
LEFT JOIN purchases ON purchases.id = asked.id
LEFT JOIN cancellations ON cancellations.id = asked.id
