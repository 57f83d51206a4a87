-- Churn among those on the premium plan at the time, where `plans` is a dbt snapshot.
FROM rt_predict('customers', 'count(orders.*) = 0', '2024-06-01', horizon := '30 days',
    versions := ['plans.(dbt_valid_from, dbt_valid_to)'], among := 'last(plans.tier) = ''premium''');
