"""RT-J's context sampler. The entry point is `expansion.sample_rtj_contexts`."""
