"""Runs a Python function inside a call, to inspect state that the public functions do not return."""

from duckrt.hosts.connection import register_functions
from duckrt.planner.registry import PREDICT_ARGUMENTS, FunctionSpec
from duckrt.planner.result_columns import build_text_columns


def run_inside_call(con, arguments, inspect):
    """Return `inspect(execution)`, for the ExecutionContext of a call that takes rt_predict's `arguments`."""
    results = []

    def run_inspection(execution):
        results.append(inspect(execution))
        return []

    function = FunctionSpec("_rt_inspect", run_inspection, PREDICT_ARGUMENTS, build_text_columns("unused"))
    register_functions(con, extra_functions=[function])
    con.execute(f"FROM _rt_inspect({arguments})").fetchall()
    return results[0]
