sources:
  - name: shop
    schema: main
    tables:
      - name: customers
      - name: orders
      - name: products
        columns:
          - name: id
            data_tests: [unique, not_null]
