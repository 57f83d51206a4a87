-- Each saved day of `daily_spend` whose 30 days have passed, against what was spent and beside the naive baselines.
select anchor as as_of, method, metric, value, rows
from rt_monitor(
    '{{ ref("customers").render() }}', 'sum(orders.amount)',
    horizon := '30 days',
    tables := ['{{ ref("orders").render() }}'],
    predictions := '{{ ref("daily_spend").render() }}'
)
