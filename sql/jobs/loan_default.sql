-- The default risk of applications that are not loans yet. A loan's outcome is known once its term is over.
FROM rt_predict('loans', 'status IN (''B'', ''D'')', known_at := 'date + to_months(duration)',
    new_rows := 'applications');
