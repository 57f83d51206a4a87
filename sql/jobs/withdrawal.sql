-- Which students who are still enrolled will withdraw?
FROM rt_predict('enrollments', 'count(outcomes.*) FILTER (outcomes.final_result = ''Withdrawn'') > 0', '2014-03-01',
    horizon := '30 days', among := 'count(outcomes.*) = 0');
