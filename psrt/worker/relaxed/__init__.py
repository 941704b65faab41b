"""The engine's side of training out of lockstep."""
