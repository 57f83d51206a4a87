-- A stored model. It is fitted once, and again only by `dbt build --full-refresh`.
{{ config(materialized='incremental') }}

-- `--empty` leaves a table with no rows, which must be fitted too.
{% if is_incremental() and run_query("from " ~ this ~ " limit 1").rows %}
from {{ this }} limit 0
{% else %}
from rt_fit(
    '{{ ref("customers").render() }}', 'count(orders.*) = 0',
    horizon := '90 days',
    tables := ['{{ ref("orders").render() }}', '{{ source("shop", "products").render() }}']
)
{% endif %}
