-- The inputs of the stored model now, against those at its fit. The test `churn_inputs_have_not_drifted` reads it.
from rt_drift(
    '{{ ref("customers").render() }}', 'count(orders.*) = 0',
    horizon := '90 days',
    tables := ['{{ ref("orders").render() }}', '{{ source("shop", "products").render() }}'],
    fitted := '{{ ref("churn_model").render() }}'
)
