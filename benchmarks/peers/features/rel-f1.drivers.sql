-- For driver-dnf, driver-top3 and driver-position. Written for this project by a language model, not by an expert.
-- Windows count races and not days, because a frozen database ends years before some of the rows asked about.
WITH past_results AS (
    SELECT id, time, results.*, (statusId <> 1)::INT AS dnf,
           row_number() OVER (PARTITION BY id ORDER BY date DESC, resultId) AS ago
    FROM asked JOIN results ON driverId = entity AND date <= time
), form AS (
    SELECT id, count(*) AS starts, arg_min(constructorId, ago) AS team,
           date_diff('day', max(date), any_value(time)) AS days_since_race,
           arg_min(positionOrder, ago) AS last_finish, arg_min(grid, ago) AS last_grid, arg_min(dnf, ago) AS last_dnf,
           avg(positionOrder) FILTER (ago <= 3) AS finish_3, avg(positionOrder) FILTER (ago <= 10) AS finish_10,
           avg(positionOrder) FILTER (ago <= 30) AS finish_30, min(positionOrder) FILTER (ago <= 10) AS best_10,
           avg(nullif(grid, 0)) FILTER (ago <= 3) AS grid_3, avg(nullif(grid, 0)) FILTER (ago <= 10) AS grid_10,
           avg((grid BETWEEN 1 AND 3)::INT) FILTER (ago <= 20) AS front_20,
           avg(dnf) FILTER (ago <= 5) AS dnf_5, avg(dnf) FILTER (ago <= 20) AS dnf_20, avg(dnf) AS dnf_ever,
           avg((points > 0)::INT) FILTER (ago <= 10) AS scoring_10, avg((positionOrder <= 3)::INT) AS podiums
    FROM past_results GROUP BY id
), past_qualifying AS (
    SELECT id, position, row_number() OVER (PARTITION BY id ORDER BY date DESC, qualifyId) AS ago
    FROM asked JOIN qualifying ON driverId = entity AND date <= time
), pace AS (
    SELECT id, arg_min(position, ago) AS last_qualifying, avg(position) FILTER (ago <= 5) AS qualifying_5,
           min(position) FILTER (ago <= 10) AS best_qualifying_10,
           avg((position <= 3)::INT) FILTER (ago <= 20) AS top3_20
    FROM past_qualifying GROUP BY id
), team_form AS (
    SELECT constructorId, date, avg(avg(positionOrder)) OVER ten AS team_finish_10,
           avg(avg(nullif(grid, 0))) OVER ten AS team_grid_10, avg(avg((statusId <> 1)::INT)) OVER ten AS team_dnf_10
    FROM results GROUP BY constructorId, date
    WINDOW ten AS (PARTITION BY constructorId ORDER BY date ROWS 9 PRECEDING)
), field AS (
    SELECT date, avg(count(*)) OVER ten AS field_size, avg(avg((statusId <> 1)::INT)) OVER ten AS field_dnf
    FROM results GROUP BY date WINDOW ten AS (ORDER BY date ROWS 9 PRECEDING)
)
SELECT asked.id, month(time) AS month, date_diff('day', dob, time) / 365.25 AS age,
       form.* EXCLUDE (id, team), pace.* EXCLUDE (id), team_finish_10, team_grid_10, team_dnf_10, field_size, field_dnf,
       own.position AS standing, own.wins, theirs.position AS team_standing
FROM asked JOIN drivers ON drivers.driverId = entity
LEFT JOIN form ON form.id = asked.id
LEFT JOIN pace ON pace.id = asked.id
ASOF LEFT JOIN team_form ON team_form.constructorId = team AND team_form.date <= time
ASOF LEFT JOIN field ON field.date <= time
ASOF LEFT JOIN standings own ON own.driverId = entity AND own.date <= time
ASOF LEFT JOIN constructor_standings theirs ON theirs.constructorId = team AND theirs.date <= time
