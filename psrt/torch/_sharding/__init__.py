"""A model that is sharded over all ranks: its gradients go to their owners, and its weights come from a copy."""
