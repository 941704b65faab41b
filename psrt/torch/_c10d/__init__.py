"""The torch.distributed backend, and the collectives that it shares with the rest of the API."""
