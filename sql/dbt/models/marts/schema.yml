# duckrt reads its keys and links from these tests.
models:
  - name: customers
    columns:
      - name: customer_id
        data_tests: [unique, not_null]

  - name: orders
    columns:
      - name: order_id
        data_tests: [unique, not_null]
      - name: buyer
        data_tests:
          - relationships:
              arguments: {to: ref('customers'), field: customer_id}
      - name: item
        data_tests:
          - relationships:
              arguments: {to: "source('shop', 'products')", field: id}

  - name: churn_scores
    columns:
      - name: customer_id
        data_tests: [unique]
      - name: probability
        data_tests: [not_null]
