"""One module for each SQL function. Each builds its result batches from the stages in `duckrt.pipeline`."""
