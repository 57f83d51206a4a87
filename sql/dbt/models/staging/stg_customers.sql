select id as customer_id, signed_up_at, plan, country
from {{ source('shop', 'customers') }}
