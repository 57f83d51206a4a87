shop:
  target: dev
  outputs:
    dev:
      type: duckdb
      path: shop.duckdb  # made from ../shop.sql
      schema: analytics
      threads: 4
      plugins:
        - module: duckrt.dbt
