-- A small shop with 18 months of orders. Every value comes from a hash, so it is the same each time.
-- Customers order at their own pace until they lapse, and those on the basic plan lapse sooner.
CREATE TEMP MACRO chance(id, purpose) AS (hash(id || purpose) % 1000000 + 0.5) / 1000000;

CREATE TABLE customers (id INTEGER PRIMARY KEY, signed_up_at TIMESTAMP, plan VARCHAR, country VARCHAR);
CREATE TABLE products (id INTEGER PRIMARY KEY, name VARCHAR, category VARCHAR, price DECIMAL(8, 2));
CREATE TABLE orders (
    id INTEGER PRIMARY KEY,
    customer_id INTEGER REFERENCES customers (id),
    product_id INTEGER REFERENCES products (id),
    ordered_at TIMESTAMP,
    qty INTEGER,
    price DECIMAL(8, 2)
);

INSERT INTO customers
SELECT
    id,
    TIMESTAMP '2023-01-01' + to_minutes((chance(id, 'signup') * 500 * 1440)::INTEGER),
    CASE WHEN chance(id, 'plan') < 0.3 THEN 'premium' ELSE 'basic' END,
    ['France', 'Germany', 'Spain', 'Sweden'][1 + floor(chance(id, 'country') * 4)::INTEGER]
FROM range(1, 601) AS _(id);

INSERT INTO products
SELECT id, 'Item ' || id, ['books', 'garden', 'kitchen', 'toys'][1 + id % 4], 4 + 80 * chance(id, 'price') ** 2
FROM range(1, 41) AS _(id);

INSERT INTO orders
WITH habits AS (
    SELECT
        id,
        signed_up_at,
        6 + 50 * chance(id, 'pace') ** 2 AS days_between,
        -ln(chance(id, 'stay')) * CASE plan WHEN 'premium' THEN 900 ELSE 250 END AS days_staying
    FROM customers
),
visits AS (
    SELECT id, id || '/' || n AS visit, signed_up_at, (n + chance(visit, 'day')) * days_between AS day
    FROM habits, range(100) AS _(n)
    WHERE day < days_staying
),
purchases AS (
    SELECT
        *,
        signed_up_at + to_minutes((day * 1440)::INTEGER) AS ordered_at,
        1 + (id * 7 + floor(chance(visit, 'product') ** 3 * 40)::INTEGER) % 40 AS product_id
    FROM visits
)
SELECT
    row_number() OVER (ORDER BY ordered_at, visit),
    purchases.id,
    product_id,
    ordered_at,
    1 + floor(chance(visit, 'qty') ** 2 * 4),
    price
FROM purchases JOIN products ON products.id = product_id
WHERE ordered_at < TIMESTAMP '2024-07-01';
