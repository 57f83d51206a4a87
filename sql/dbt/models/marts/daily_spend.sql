-- Each run appends its day's forecast of 30-day spend. A second run on the same day replaces it.
{{ config(materialized='incremental', unique_key='as_of', incremental_strategy='delete+insert') }}

select customer_id, as_of, prediction, median, lower, upper
from rt_predict(
    '{{ ref("customers").render() }}', 'sum(orders.amount)', '{{ var("day", run_started_at.date()) }}',
    horizon := '30 days',
    tables := ['{{ ref("orders").render() }}']
)
