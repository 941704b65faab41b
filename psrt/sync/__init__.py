"""When replicas exchange, as state machines: no torch, clocks or locks. tests/simulation drives them."""
