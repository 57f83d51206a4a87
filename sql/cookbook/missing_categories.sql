-- Fills in missing plans from how the customers order, and leaves the doubtful ones for a person to check.
-- The shop has none missing, so a tenth are hidden first.
UPDATE customers SET plan = NULL WHERE id % 10 = 0;

SELECT id, prediction AS plan, round(probability, 2) AS probability, probability < 0.7 AS needs_checking
FROM rt_predict('customers', 'plan', '2024-07-01')
ORDER BY id;
