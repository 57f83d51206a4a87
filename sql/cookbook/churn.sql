-- Recent buyers who are likely to place no order in the next 90 days, and their risk if they were on the premium plan.
-- The gap shows what goes with the plan in past data, not what moving them would do.
CREATE TEMP TABLE churn_model AS
FROM rt_fit('customers', 'count(orders.*) = 0', horizon := '90 days', active := '90 days');

SELECT id, plan, actual.probability AS risk, premium.probability AS risk_on_premium
FROM rt_predict('customers', 'count(orders.*) = 0', horizon := '90 days', active := '90 days',
    fitted := 'churn_model') actual
JOIN rt_predict('customers', 'count(orders.*) = 0', horizon := '90 days', active := '90 days',
    fitted := 'churn_model', assume := {'plan': 'premium'}) premium USING (id)
JOIN customers USING (id)
ORDER BY risk DESC, id
LIMIT 20;
