"""getML's FastProp at its defaults, over the tables that link to the entity, then LightGBM.

It runs in the environment of requirements-getml.txt.
"""

import getml
import numpy as np
import pandas as pd
from boosting import fit_and_predict
from getml_engine import launch_engine
from harness import Problem, run


def upload(name: str, frame: pd.DataFrame, link: str, time_column: str | None, ignored: list[str]) -> getml.DataFrame:
    frame = frame.drop(columns=ignored).dropna(subset=link)
    # Keys are compared as text, and a link with NULLs arrives as floats, which would read '7.0'.
    frame[link] = frame[link].convert_dtypes().astype(str)
    rest = frame.drop(columns=[link, time_column or link, "label"], errors="ignore")
    roles = {
        "join_key": [link],
        "time_stamp": [time_column] if time_column else [],
        "target": ["label"] if name == "asked" else [],
        "numerical": list(rest.select_dtypes(["number", "bool"])),
        "categorical": list(rest.select_dtypes("object")),
    }
    used = frame[sum(roles.values(), [])].astype(dict.fromkeys(roles["numerical"], float))
    return getml.DataFrame.from_pandas(used, name, roles)


def solve(problem: Problem, threads: int | None) -> np.ndarray:
    labels = problem.labels.astype(float).reindex(problem.rows.index, fill_value=0)  # getML refuses NULLs
    population = upload("asked", problem.rows.assign(label=labels), "entity", "time", [])
    model = getml.data.DataModel(population.to_placeholder())
    children = {}
    for table, spec in problem.specs.items():
        links = spec.get("fkeys") or {}
        time_column = spec.get("time_col")
        for link in (column for column, parent in links.items() if parent == problem.entity_table):
            name = f"{table}_{link}"
            keys = [key for key in (spec.get("pkey"), *links) if key and key != link]
            children[name] = upload(name, problem.tables[table], link, time_column, keys)
            model.add(child := children[name].to_placeholder())
            model.population.join(
                child, on=("entity", link), time_stamps=("time", time_column) if time_column else None
            )
    loss = "CrossEntropyLoss" if problem.objective == "binary" else "SquareLoss"
    learner = getml.feature_learning.FastProp(loss_function=loss, num_threads=threads or 0)
    pipeline = getml.Pipeline(model, feature_learners=[learner])
    pipeline.fit(population[: len(problem.labels)], children, check=False)
    return fit_and_predict(problem, pd.DataFrame(pipeline.transform(population, children)), threads)


if __name__ == "__main__":
    with launch_engine() as server:
        run(solve, server=server)
