"""The training tasks of the convergence benchmark."""

from collections.abc import Iterator
from typing import Protocol

import torch
from torch import nn
from torch.nn import functional

from psrt.demo import workload


class Task(Protocol):
    title: str
    steps: int

    def model(self, seed: int) -> nn.Module: ...

    def optimizer(self, model: nn.Module) -> torch.optim.Optimizer: ...

    def losses(self, model: nn.Module, rank: int, seed: int) -> Iterator[torch.Tensor]: ...

    def held_out_loss(self, model: nn.Module) -> float: ...


class Text:
    """The demo's transformer at half its width, 0.6 M parameters, since the benchmark trains it 75 times."""

    title = "Transformer, AdamW"
    steps = 200

    def __init__(self) -> None:
        self._corpus = workload.Corpus()

    def model(self, seed: int) -> nn.Module:
        return workload.new_model(self._corpus, seed, width=128)

    def optimizer(self, model: nn.Module) -> torch.optim.Optimizer:
        return torch.optim.AdamW(model.parameters(), lr=workload.LEARNING_RATE, fused=True)

    def losses(self, model: nn.Module, rank: int, seed: int) -> Iterator[torch.Tensor]:
        return (workload.loss_on(model, batch) for batch in self._corpus.batches(rank, seed))

    def held_out_loss(self, model: nn.Module) -> float:
        return self._corpus.held_out_loss(model)


class Digits:
    """scikit-learn's copy of Alpaydin and Kaynak's handwritten digits: 1,797 images of 8 by 8, a quarter held out."""

    title = "Convolutional net, momentum SGD"
    steps = 200

    def __init__(self) -> None:
        from sklearn.datasets import load_digits

        digits = load_digits()
        images, labels = (
            torch.tensor(digits.images, dtype=torch.float32)[:, None] / 8 - 0.6,
            torch.tensor(digits.target),
        )
        held_out = torch.arange(len(labels)) % 4 == 0
        self._training, self._held_out = (images[~held_out], labels[~held_out]), (images[held_out], labels[held_out])

    def model(self, seed: int) -> nn.Module:
        torch.manual_seed(seed)
        layers = [
            nn.Conv2d(1, 32, 3, padding=1),
            nn.ReLU(),
            nn.Conv2d(32, 64, 3, padding=1),
            nn.ReLU(),
            nn.MaxPool2d(2),
        ]
        layers += [nn.Conv2d(64, 64, 3, padding=1), nn.ReLU(), nn.Flatten(), nn.Linear(1024, 128), nn.ReLU()]
        return nn.Sequential(*layers, nn.Linear(128, 10))

    def optimizer(self, model: nn.Module) -> torch.optim.Optimizer:
        return torch.optim.SGD(model.parameters(), lr=0.03, momentum=0.9)

    def losses(self, model: nn.Module, rank: int, seed: int) -> Iterator[torch.Tensor]:
        (images, labels), generator = self._training, torch.Generator().manual_seed(1000 * seed + rank)
        while True:
            chosen = torch.randint(len(labels), (16,), generator=generator)
            yield functional.cross_entropy(model(images[chosen]), labels[chosen])

    def held_out_loss(self, model: nn.Module) -> float:
        with torch.no_grad():
            return float(functional.cross_entropy(model(self._held_out[0]), self._held_out[1]))


TASKS: dict[str, type[Text | Digits]] = {"text": Text, "digits": Digits}
