"""A result column, and the SQL that decodes it from its wire type."""

from dataclasses import dataclass

from duckrt.schema.types import build_from_wire_sql, get_wire_type


@dataclass(frozen=True)
class ResultColumn:
    name: str
    type: str
    is_optional: bool = False  # a number that is costly, and so is computed only if the statement reads it

    @property
    def wire_type(self) -> str:
        return get_wire_type(self.type)

    def build_decode_sql(self, wire_sql: str) -> str:
        return build_from_wire_sql(wire_sql, self.type)


@dataclass(frozen=True)
class ProbabilityMapColumn(ResultColumn):
    """A MAP from classes of `type` to probabilities, transferred as JSON."""

    @property
    def wire_type(self) -> str:
        return "VARCHAR"

    def build_decode_sql(self, wire_sql: str) -> str:
        keys = f"CAST({wire_sql}::JSON -> 'keys' AS {get_wire_type(self.type)}[])"
        values = f"CAST({wire_sql}::JSON -> 'values' AS DOUBLE[])"
        decoded_key = build_from_wire_sql("_rt_key", self.type)
        return f"map(list_transform({keys}, lambda _rt_key: {decoded_key}), {values})"


def build_embedding_column(width: int) -> ResultColumn:
    return ResultColumn("embedding", f"FLOAT[{width}]")


def build_text_columns(*names: str) -> list[ResultColumn]:
    return [ResultColumn(name, "VARCHAR") for name in names]
