"""Models whose ranks hold different parts: FSDP2, tensor parallelism and pipeline stages."""
