"""Fine-tunes the transformer for rt_fit."""
