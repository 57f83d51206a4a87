-- Fails the build on drift, and `churn_scores` is then skipped.
-- Repair the data, or accept the change with `dbt build --full-refresh --select churn_model+`.
select * from {{ ref('churn_drift') }} where drift > {{ var('max_drift', 0.25) }}
-- A known change: the example shop takes no sign-ups after 2024-05-15.
and not (source_table = 'customers' and change = 'missing rows')
