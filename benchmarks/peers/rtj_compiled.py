"""Times the compiled CUDA forward pass of the official RT-J package, for one context size and one mask mode.

It prints 'compiled', waits for a line on stdin, and then prints JSON. The caller can thus compile several
configurations concurrently and time them one at a time.
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

os.environ["TORCHDYNAMO_DISABLE"] = "0"

import torch
from rt.model import RelationalTransformer
from rtj_official import OfficialSampler

REPETITION_COUNT = 5


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("settings", type=json.loads)
    settings = parser.parse_args().settings
    cell_count = settings["cells"]
    row_indices = settings["rows"]
    batch_size = settings["batch_size"]
    model = RelationalTransformer.from_pretrained(
        settings["model"], device="cuda", compile=True, materialize_attn_masks=settings["materialize_masks"]
    )
    model = model.bfloat16().eval()

    with tempfile.TemporaryDirectory() as work_directory, torch.inference_mode():
        sampler = OfficialSampler(Path(settings["directory"]), settings["task"], Path(work_directory))
        model.predict(sampler.sample_contexts(row_indices[:batch_size], cell_count), [cell_count], "cuda", None)
        print("compiled", flush=True)
        sys.stdin.readline()

        start = time.perf_counter()
        contexts = sampler.sample_contexts(row_indices, cell_count)
        sampling_seconds = time.perf_counter() - start
        # The inputs are copied to the GPU in advance, so the transfer is not timed.
        batches = [
            {name: x[offset : offset + batch_size].cuda() for name, x in contexts.items()}
            for offset in range(0, len(row_indices), batch_size)
        ]
        durations = []
        for _ in range(REPETITION_COUNT):
            start = time.perf_counter()
            for batch in batches:
                model.predict(batch, [cell_count], "cuda", None)  # synchronizes, as it returns CPU tensors
            durations.append(time.perf_counter() - start)
    print(json.dumps({"forward": statistics.median(durations), "sampling": sampling_seconds}))


if __name__ == "__main__":
    main()
