"""DDP, FSDP and optimizers. They report events to a synchronizer."""
