-- Each customer's chance of placing no order in the 90 days after the latest one in the data.
-- Naming the context in `tables` makes dbt build it first.
-- depends_on: {{ ref("churn_drift") }}
select customer_id, as_of, probability
from rt_predict(
    '{{ ref("customers").render() }}', 'count(orders.*) = 0',
    horizon := '90 days',
    tables := ['{{ ref("orders").render() }}', '{{ source("shop", "products").render() }}'],
    fitted := '{{ ref("churn_model").render() }}'
)
