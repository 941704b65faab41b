"""psrt in other frameworks. Each module imports its framework, which psrt does not install."""
