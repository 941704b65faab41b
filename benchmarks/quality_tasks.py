"""The training recipes of `benchmarks.quality`. Each rate is the best for uncompressed training, to a factor of two."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from benchmarks.slow_link_tasks import Topics
from benchmarks.tasks import Digits
from psrt.demo import workload


class Characters:
    """The demo's transformer at half its width. Larger batches make the workers' gradients agree more."""

    def __init__(self, batches: int = 1) -> None:
        self._corpus, self._batches = workload.Corpus(), batches

    def model(self, seed: int) -> nn.Module:
        return workload.new_model(self._corpus, seed, width=128)

    def losses(self, model: nn.Module, rank: int, seed: int) -> Iterator[torch.Tensor]:
        for batches in zip(*[self._corpus.batches(rank, seed)] * self._batches, strict=True):
            inputs, targets = map(torch.cat, zip(*batches, strict=True))
            yield workload.loss_on(model, (inputs, targets))

    def held_out_loss(self, model: nn.Module, share: slice) -> float:
        return self._corpus.held_out_loss(model, share)


class _MeanOfTokens(nn.Module):
    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return tokens.mean(1)


class TopicsWithLora(Topics):
    """It classifies the tokens' mean, since through BERT's frozen pooler it learns only how common each topic is."""

    def model(self, seed: int) -> nn.Module:
        from peft import LoraConfig, get_peft_model

        settings = LoraConfig(task_type="SEQ_CLS", r=8, target_modules="all-linear")
        (encoder := super().model(seed)).set_submodule("bert.pooler", _MeanOfTokens())
        model: nn.Module = get_peft_model(encoder, settings)
        return model


class SharedDigits(Digits):
    def held_out_loss(self, model: nn.Module, share: slice = slice(None)) -> float:
        return super().held_out_loss(model)


def _adamw(model: nn.Module, rate: float) -> list[torch.optim.Optimizer]:
    return [torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], rate, fused=True)]


def _sgd(model: nn.Module, rate: float) -> list[torch.optim.Optimizer]:
    return [torch.optim.SGD(model.parameters(), rate, momentum=0.9)]


def _muon(model: nn.Module, rate: float) -> list[torch.optim.Optimizer]:
    hidden = dict.fromkeys(p for p in model.get_submodule("layers").parameters() if p.dim() == 2)
    return [
        torch.optim.Muon(list(hidden), rate, weight_decay=0.01, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW([p for p in model.parameters() if p not in hidden], rate, fused=True),
    ]


class Recipe(NamedTuple):
    task: Callable[[], Any]
    optimizers: Callable[[nn.Module, float], list[torch.optim.Optimizer]]
    rate: float
    steps: int


TASKS = {
    "short": Recipe(Characters, _adamw, 4e-3, 300),
    "long": Recipe(Characters, _adamw, 2e-3, 1500),
    "large-batches": Recipe(functools.partial(Characters, batches=6), _adamw, 8e-3, 150),
    "fine-tune": Recipe(Topics, _adamw, 4e-4, 100),
    "lora": Recipe(TopicsWithLora, _adamw, 4e-3, 100),
    "convolutions": Recipe(SharedDigits, _sgd, 0.06, 200),
    "muon": Recipe(Characters, _muon, 16e-3, 200),
}
