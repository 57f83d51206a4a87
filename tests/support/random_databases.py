"""Small random databases, held as Python rows so that a test can modify and reload them."""

import random
from dataclasses import dataclass, field
from datetime import datetime, timedelta

import duckdb
import pyarrow as pa

import duckrt

START = datetime(2023, 1, 1)
ANCHOR = datetime(2023, 10, 1, 9)


@dataclass
class RandomDatabase:
    tables: dict = field(default_factory=dict)  # name -> rows
    links: list = field(default_factory=list)  # (child, column, parent)
    time_types: dict = field(default_factory=dict)  # name -> TIMESTAMP or DATE, for tables with the time column `made`

    def connect(self, shuffle_seed=None, threads=1):
        """Load the tables into a new connection. With `shuffle_seed`, in a different table order and row order."""
        con = duckdb.connect(config={"threads": threads})
        duckrt.register(con)
        names = list(self.tables)
        for name in reversed(names) if shuffle_seed else names:
            rows = self.tables[name]
            if shuffle_seed:
                rows = random.Random(shuffle_seed).sample(rows, len(rows))
            con.register("source_rows", pa.Table.from_pylist(rows))
            cast_sql = f" REPLACE (made::{self.time_types[name]} AS made)" if name in self.time_types else ""
            con.execute(f"CREATE TABLE {name} AS SELECT *{cast_sql} FROM source_rows")
        con.unregister("source_rows")
        links = [f"{child}.{column} -> {parent}.id" for child, column, parent in self.links]
        con.execute("SET VARIABLE rt_infer = false")
        con.execute("SET VARIABLE rt_keys = ?", [[f"{name}.id" for name in names]])
        con.execute("SET VARIABLE rt_links = ?", [links])
        con.execute("SET VARIABLE rt_times = ?", [[f"{name}.made" for name in self.time_types]])
        return con

    def get_visible_at(self, table_name, row):
        if self.time_types[table_name] == "DATE":
            return row["made"].replace(hour=23, minute=59, second=59, microsecond=999_999)
        return row["made"]

    def without_future(self, anchor=ANCHOR):
        """Return a copy with only the rows that are visible at `anchor`."""
        tables = {
            name: [row for row in rows if name not in self.time_types or self.get_visible_at(name, row) <= anchor]
            for name, rows in self.tables.items()
        }
        return RandomDatabase(tables, self.links, self.time_types)

    def with_future_outliers(self, anchor=ANCHOR):
        """Return a copy with extreme rows just after `anchor`, and with every later `ended` date postponed."""
        tables = {name: [dict(row) for row in rows] for name, rows in self.tables.items()}
        outlier = {"made": anchor + timedelta(microseconds=1), "size": 1e9, "sort": "never seen before"}
        for name in self.time_types:
            tables[name] += [{**row, **outlier, "id": 10**6 + row["id"]} for row in tables[name][:60]]
        for rows in tables.values():
            for row in rows:
                if row["ended"] and row["ended"] > anchor:
                    row["ended"] += timedelta(days=999)
        return RandomDatabase(tables, self.links, self.time_types)


def _add_table(database, rng, name, row_count, foreign_keys, is_timed):
    """`foreign_keys` lists (column, parent table)."""
    day_count = 200 if name == "people" else 365
    rows = []
    for row_id in range(row_count):
        # Multiples of 9 hours, so that many times tie.
        made = START + timedelta(hours=rng.randrange(0, 24 * day_count, 9))
        row = {
            "id": row_id,
            "size": rng.choice([None, 0.0, round(rng.lognormvariate(0, 1.5), 3), rng.random()]),
            "sort": rng.choice(["a", "b", "c", None]),
            "ended": rng.choice([None, made + timedelta(days=rng.randrange(1, 150))]) if row_id else made,
        }
        for column, parent in foreign_keys:
            parent_count = row_count if parent == name else len(database.tables[parent])
            # Skewed to low ids, which get a high degree. The highest id has no parent row.
            parent_id = int(rng.random() ** 2.5 * (parent_count + 1))
            row[column] = None if rng.random() < 0.05 and row_id else parent_id
        rows.append({**row, "made": made} if is_timed else row)
    database.tables[name] = rows
    database.links += [(name, column, parent) for column, parent in foreign_keys]
    if is_timed:
        database.time_types[name] = rng.choice(["TIMESTAMP", "TIMESTAMP", "DATE"])


def generate_database(seed, people=60, events=900):
    """`people` and `events` are the row counts of those tables. Some links and the last two tables are optional."""
    rng = random.Random(seed)
    database = RandomDatabase()
    _add_table(database, rng, "teams", 6, [], is_timed=False)
    item_keys = [("team", "teams")] if rng.random() < 0.5 else []
    _add_table(database, rng, "items", 12, item_keys, is_timed=rng.random() < 0.5)
    self_keys = [("friend", "people")] if rng.random() < 0.5 else []
    _add_table(database, rng, "people", people, [("team", "teams"), *self_keys], is_timed=rng.random() < 0.7)
    _add_table(database, rng, "events", events, [("person", "people"), ("item", "items")], is_timed=True)
    if rng.random() < 0.7:
        _add_table(database, rng, "parts", events, [("event", "events")], is_timed=rng.random() < 0.5)
    if rng.random() < 0.5:
        _add_table(database, rng, "notes", events // 4, [("author", "people"), ("about", "people")], is_timed=True)
    return database


def fetch_scores(con, call):
    """Run `call`, and map the columns before `prediction` to the floats from that column on."""
    result = con.execute(f"FROM {call}")
    key_length = [column[0] for column in result.description].index("prediction")
    return {
        row[:key_length]: [value for value in row[key_length:] if isinstance(value, float)] for row in result.fetchall()
    }
