"""The benchmark harness, the memory report, the self-check and the trainer."""
