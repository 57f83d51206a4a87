"""Heterogeneous GraphSAGE: RelBench's graph and layers, with PyTorch Geometric's temporal sampler.

It runs in the environment of requirements-graphsage.txt. The sizes are cut to suit one core: RelBench's
own example has 128 channels, 4 encoder layers, 128 and 64 neighbours, and 10 whole epochs in batches of 512.
"""

import copy
from itertools import chain, islice, repeat

import numpy as np
import pandas as pd
import torch
from harness import Problem, run
from relbench.base import Database, Table
from relbench.modeling.graph import make_pkey_fkey_graph
from relbench.modeling.nn import HeteroEncoder, HeteroGraphSAGE, HeteroTemporalEncoder
from relbench.modeling.utils import get_stype_proposal, to_unix_time
from sklearn.metrics import mean_absolute_error, roc_auc_score
from torch_frame import stype
from torch_geometric import seed_everything
from torch_geometric.data import HeteroData
from torch_geometric.loader import NeighborLoader

CHANNELS = 64
ENCODER_LAYERS = 2
NEIGHBOURS = [32, 16]  # the latest ones
BATCH = 128
ROUNDS = 6  # the weights are kept from the round that does best on the held-out rows
STEPS_PER_ROUND = 25
LEARNING_RATE = 0.005


def build_graph(problem: Problem) -> tuple[HeteroData, dict, np.ndarray]:
    """The graph, its columns' statistics, and the node of each row. RelBench needs keys to be 0…n−1."""
    specs = problem.specs
    keys = {name: pd.Index(problem.tables[name][spec["pkey"]]) for name, spec in specs.items() if spec.get("pkey")}
    tables = {}
    for name, spec in specs.items():
        frame = problem.tables[name].copy()
        links = spec.get("fkeys") or {}
        for column, parent in (links | ({spec["pkey"]: name} if name in keys else {})).items():
            frame[column] = pd.Series(keys[parent].get_indexer(frame[column])).where(lambda node: node >= 0)
        tables[name] = Table(frame, links, spec.get("pkey"), spec.get("time_col"))
    database = Database(tables)
    # RelBench embeds text with GloVe, a download. Here each distinct text is a category.
    types = {
        name: {column: stype.categorical if kind == stype.text_embedded else kind for column, kind in columns.items()}
        for name, columns in get_stype_proposal(database).items()
    }
    nodes = keys[problem.entity_table].get_indexer(problem.rows["entity"])
    if (nodes < 0).any():
        raise ValueError(f"Some of the task's entities are not in {problem.entity_table} by the cutoff.")
    return *make_pkey_fkey_graph(database, types), nodes


class Network(torch.nn.Module):
    def __init__(self, graph: HeteroData, statistics: dict, entity_table: str) -> None:
        super().__init__()
        self.entity_table = entity_table
        columns = {name: graph[name].tf.col_names_dict for name in graph.node_types}
        sizes = {"channels": CHANNELS, "num_layers": ENCODER_LAYERS}
        self.rows = HeteroEncoder(CHANNELS, columns, statistics, torch_frame_model_kwargs=sizes)
        self.ages = HeteroTemporalEncoder(list(graph.time_dict), CHANNELS)
        self.sage = HeteroGraphSAGE(graph.node_types, graph.edge_types, CHANNELS, "sum", len(NEIGHBOURS))
        self.head = torch.nn.Linear(CHANNELS, 1)

    def forward(self, batch: HeteroData) -> torch.Tensor:
        times = batch[self.entity_table].seed_time
        ages = self.ages(times, batch.time_dict, batch.batch_dict)
        states = {name: state + ages.get(name, 0) for name, state in self.rows(batch.tf_dict).items()}
        return self.head(self.sage(states, batch.edge_index_dict)[self.entity_table][: len(times)]).squeeze(1)


def solve(problem: Problem, threads: int | None) -> np.ndarray:
    seed_everything(0)
    torch.set_num_threads(threads or torch.get_num_threads())
    graph, statistics, nodes = build_graph(problem)
    table = problem.entity_table
    times = to_unix_time(problem.rows["time"])
    labels = problem.labels.to_numpy("float32")
    binary = problem.objective == "binary"
    train_rows = np.flatnonzero(~problem.held_out)
    held_out = np.flatnonzero(problem.held_out)
    # Amounts in the hundreds are beyond the reach of so few steps, unless they are scaled.
    center = 0 if binary else float(np.median(labels[train_rows]))
    scale = 1 if binary else float(np.abs(labels[train_rows] - center).mean()) or 1
    targets = torch.from_numpy((labels[train_rows] - center) / scale)

    def build_loader(rows: np.ndarray, shuffle: bool = False) -> NeighborLoader:
        seeds = {"input_nodes": (table, torch.from_numpy(nodes[rows])), "input_time": torch.from_numpy(times[rows])}
        return NeighborLoader(
            graph, NEIGHBOURS, time_attr="time", temporal_strategy="last", batch_size=BATCH, shuffle=shuffle, **seeds
        )

    @torch.no_grad()
    def predict(loader: NeighborLoader) -> np.ndarray:
        outputs = torch.cat([network.eval()(batch) for batch in loader])
        return (outputs.sigmoid() if binary else outputs * scale + center).numpy()

    network = Network(graph, statistics, table)
    optimizer = torch.optim.Adam(network.parameters(), LEARNING_RATE)
    loss = torch.nn.BCEWithLogitsLoss() if binary else torch.nn.L1Loss()
    train_batches = chain.from_iterable(repeat(build_loader(train_rows, shuffle=True)))
    validation_loader = build_loader(held_out)
    rounds = []
    for _ in range(ROUNDS):
        for batch in islice(train_batches, STEPS_PER_ROUND):
            optimizer.zero_grad()
            loss(network.train()(batch), targets[batch[table].input_id]).backward()
            optimizer.step()
        pair = labels[held_out], predict(validation_loader)
        error = -roc_auc_score(*pair) if binary else mean_absolute_error(*pair)
        rounds.append((error, copy.deepcopy(network.state_dict())))
    network.load_state_dict(min(rounds, key=lambda entry: entry[0])[1])
    return predict(build_loader(np.arange(len(labels), len(nodes))))


if __name__ == "__main__":
    run(solve, warm_up=False)
