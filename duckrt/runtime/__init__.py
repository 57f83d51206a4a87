"""The lifecycle of a call: plan cache, worker thread, row transfer and cancellation."""
