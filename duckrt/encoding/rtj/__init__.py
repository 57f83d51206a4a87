"""The context encoding of the published RT-J checkpoints."""
