-- Which running subscriptions end next month?
FROM rt_predict('subscriptions', 'happens(subscriptions.ended_at)', '2024-05-01', horizon := '1 month',
    among := 'ended_at IS NULL');
