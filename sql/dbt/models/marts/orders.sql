select order_id, buyer, item, ordered_at, qty, qty * price as amount
from {{ ref('stg_orders') }}
