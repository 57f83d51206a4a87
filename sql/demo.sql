-- Which of the shop's recent buyers will place no order in the next 90 days? Run sql/shop.sql first.
SELECT id, plan, as_of, prediction AS will_churn, round(probability, 3) AS probability
FROM rt_predict('customers', 'count(orders.*) = 0', '2024-07-01', horizon := '90 days', active := '90 days')
JOIN customers USING (id)
ORDER BY probability DESC, id
LIMIT 10;
