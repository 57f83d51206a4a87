-- Will this question get an answer within a day of being asked?
FROM rt_predict('posts', 'count(posts.*) > 0', anchor := 'CreationDate', horizon := '1 day',
    via := ['posts.ParentId'], among := 'PostTypeId = 1');
