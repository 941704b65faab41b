"""How the state of training reaches workers that arrive."""
