"""The cell names that the model reads, and their similarity to the target's name."""

import numpy as np

from duckrt.features.specs import FeatureSpec, get_feature_source
from duckrt.model.config import ModelConfig
from duckrt.model.text_embeddings import embed_names
from duckrt.schema.model import Schema, Table
from duckrt.schema.naming import singularize, split_identifier

BASELINE_COSINE = 0.3  # typical of two unrelated names in one database


def format_cell_name(table: Table, column_name: str | None) -> str:
    """Trained checkpoints depend on this text."""
    return f"{column_name or 'rows'} of {table.name}"


def format_feature_name(spec: FeatureSpec, schema: Schema, target_table: Table) -> str:
    table, column_name = get_feature_source(spec, schema, target_table)
    return format_cell_name(table, column_name if spec.expression else None)


def _shorten_name(cell_name: str) -> str:
    """Return the column name, or the table name for a row cell. A shared table name would dominate the similarity."""
    column_name, _, table_name = cell_name.rpartition(" of ")
    return table_name if column_name == "rows" else column_name


def embed_schema_names(schema: Schema, names: list[str], embedder: str) -> np.ndarray:
    """Embed `names` in one batch with every name of `schema`, so that later queries hit the cache."""
    schema_names = [
        format_cell_name(table, column_name)
        for table in schema.tables
        for column_name in (None, *(column.name for column in table.columns))
    ]
    return embed_names([*names, *schema_names, *map(_shorten_name, schema_names)], embedder)[: len(names)]


def compute_name_similarities(schema: Schema, target_name: str, names: list[str], config: ModelConfig) -> np.ndarray:
    """[names], from 0 to 1. Rounded, because the last digits of an embedding depend on its batch."""
    short_names = [_shorten_name(name) for name in (target_name, *names)]
    if not config.reads_names:  # the fraction of shared words needs no embedder, whose import takes seconds
        target_words, *word_sets = ({*map(singularize, split_identifier(name))} for name in short_names)
        return np.array([len(words & target_words) / max(len(words | target_words), 1) for words in word_sets])
    embeddings = embed_schema_names(schema, short_names, config.embedder).astype(np.float64)
    cosines = embeddings[1:] @ embeddings[0]
    return np.round(np.maximum(cosines - BASELINE_COSINE, 0) / (1 - BASELINE_COSINE), 1)
