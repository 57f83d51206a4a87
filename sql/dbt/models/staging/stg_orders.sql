select id as order_id, customer_id as buyer, product_id as item, ordered_at, qty, price
from {{ source('shop', 'orders') }}
