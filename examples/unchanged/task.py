"""What these scripts train: a net that predicts the next byte of Python's reference manual."""

from pydoc_data.topics import topics

import torch
from torch import nn
from torch.utils.data import TensorDataset

CONTEXT, BATCH, HELD_OUT, LEARNING_RATE = 8, 128, 2048, 1e-3

_text = torch.tensor(list(" ".join(" ".join(topics.values()).split()).encode()))
_rows = _text.unfold(0, CONTEXT + 1, 1)
_rows = _rows[torch.randperm(len(_rows), generator=torch.Generator().manual_seed(0))]


def new_model() -> nn.Sequential:
    torch.manual_seed(0)
    hidden = nn.Linear(32 * CONTEXT, 1024), nn.GELU(), nn.Linear(1024, 1024), nn.GELU()
    return nn.Sequential(nn.Embedding(256, 32), nn.Flatten(), *hidden, nn.Linear(1024, 256))


def dataset(samples: int) -> TensorDataset:
    return TensorDataset(_rows[HELD_OUT : HELD_OUT + samples])


def loss_on(model: nn.Module, rows: torch.Tensor) -> torch.Tensor:
    rows = rows.to(next(model.parameters()).device)
    return nn.functional.cross_entropy(model(rows[:, :-1]), rows[:, -1])


@torch.no_grad()
def report(model: nn.Module) -> None:
    print(f"held-out loss {loss_on(model, _rows[:HELD_OUT]).item()}\n", end="")
