"""Times the CPU forward pass of the two other RT-J packages, in their own environment. Prints JSON."""

import argparse
import json
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from relational_transformers.batch import RelationalBatch
from relational_transformers.torch_model import RTJModel
from rtj_official import OfficialSampler

BLOCK_COUNT = 12
# A longer pass is extrapolated from one block, because all blocks cost the same.
MAX_FULL_PASS_SECONDS = 30


def time_forward_pass(
    model: Any, run_forward: Callable[[], object], clock: Callable[[], float], run_all_blocks: bool
) -> tuple[float, bool]:
    """Return the seconds of one pass, and whether they were measured on all blocks rather than extrapolated."""
    blocks = model.blocks

    def time_blocks(block_count: int) -> float:
        model.blocks = blocks[:block_count]
        start = clock()
        with torch.inference_mode():
            run_forward()
        model.blocks = blocks
        return clock() - start

    time_blocks(1)  # a warm-up, whose one-time costs would otherwise be multiplied by BLOCK_COUNT
    overhead = time_blocks(0)
    estimate = overhead + BLOCK_COUNT * (time_blocks(1) - overhead)
    if run_all_blocks or estimate < MAX_FULL_PASS_SECONDS:
        return time_blocks(BLOCK_COUNT), True
    return estimate, False


def main() -> None:
    # Imported after rtj_official, which disables compilation.
    from rt.model import RelationalTransformer

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("settings", type=json.loads)
    settings = parser.parse_args().settings
    torch.set_num_threads(settings["threads"])
    dtype = getattr(torch, settings["dtype"])
    time_pass = partial(time_forward_pass, clock=getattr(time, settings["clock"]), run_all_blocks=settings["whole"])
    with tempfile.TemporaryDirectory() as work_directory:
        sampler = OfficialSampler(Path(settings["directory"]), settings["task"], Path(work_directory))
        batches = {cell_count: sampler.sample_contexts([0], cell_count) for cell_count in settings["cells"]}

    # Both packages mask a dense product, so their time depends on neither the weights nor the row.
    results: dict[str, dict[int, tuple[float, bool]]] = {"relational-transformers": {}, "official": {}}
    peer_model = RTJModel().to(dtype).eval()
    official_model = RelationalTransformer.from_pretrained(settings["model"]).to(dtype).eval()
    for cell_count, batch in batches.items():
        peer_batch = RelationalBatch.from_mapping({**batch, "boolean_values": batch["number_values"]}).to("cpu", dtype)
        results["relational-transformers"][cell_count] = time_pass(peer_model, partial(peer_model, peer_batch))
        official_batch = {name: x.to(dtype) if x.is_floating_point() else x for name, x in batch.items()}
        run_official = partial(official_model.predict, official_batch, [cell_count], "cpu", None)
        results["official"][cell_count] = time_pass(official_model, run_official)
    print(json.dumps(results))


if __name__ == "__main__":
    main()
