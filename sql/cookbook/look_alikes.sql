-- The customers most like the ten biggest spenders. Likeness is judged by what bears on the question.
WITH embedded AS MATERIALIZED (
    FROM rt_embed('customers', 'sum(orders.price * orders.qty)', horizon := '90 days')
),
best AS (
    SELECT customer_id AS id FROM orders GROUP BY ALL ORDER BY sum(price * qty) DESC, id LIMIT 10
)
SELECT others.id, avg(array_cosine_similarity(others.embedding, seeds.embedding)) AS similarity
FROM (FROM embedded ANTI JOIN best USING (id)) others, (FROM embedded SEMI JOIN best USING (id)) seeds
GROUP BY others.id
ORDER BY similarity DESC, others.id
LIMIT 20;
