"""A character-level transformer of 2.4 M parameters, on the English text of Python's own help topics."""

from collections.abc import Iterator
from pydoc_data.topics import topics

import torch
from torch import nn
from torch.nn import functional

CONTEXT, WIDTH, LAYERS, HEADS = 32, 256, 3, 4
SEQUENCES = 4  # for each rank and step
LEARNING_RATE = 1e-3
_HELD_OUT_SHARE = 0.1
_HELD_OUT_SEQUENCES = 512

Batch = tuple[torch.Tensor, torch.Tensor]


class Corpus:
    def __init__(self) -> None:
        text = "\n".join(topics[title] for title in sorted(topics))
        self.alphabet = sorted(set(text))
        code = {character: index for index, character in enumerate(self.alphabet)}
        codes = torch.tensor([code[character] for character in text])
        cut = int(len(codes) * (1 - _HELD_OUT_SHARE))
        self._training, self._held_out = codes[:cut], codes[cut:]

    def batches(self, rank: int, seed: int = 0) -> Iterator[Batch]:
        generator = torch.Generator().manual_seed(1000 * seed + rank)
        while True:
            starts = torch.randint(len(self._training) - CONTEXT, (SEQUENCES,), generator=generator)
            yield _windows(self._training, starts)

    def held_out_loss(self, model: nn.Module, share: slice = slice(None)) -> float:
        starts = torch.linspace(0, len(self._held_out) - CONTEXT - 1, _HELD_OUT_SEQUENCES).long()[share]
        with torch.no_grad():
            return float(torch.stack([loss_on(model, _windows(self._held_out, s)) for s in starts.split(64)]).mean())


def _windows(codes: torch.Tensor, starts: torch.Tensor) -> Batch:
    windows = codes[starts[:, None] + torch.arange(CONTEXT + 1)]
    return windows[:, :-1], windows[:, 1:]


class _Layer(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(width)
        self.queries_keys_values = nn.Linear(width, 3 * width)
        self.mix = nn.Linear(width, width)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        heads = self.queries_keys_values(self.attention_norm(x)).unflatten(-1, (3, HEADS, -1))
        queries, keys, values = heads.permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(queries, keys, values, is_causal=True)
        x = x + self.mix(attended.transpose(1, 2).flatten(2))
        return x + self.feed_forward(x)


class Transformer(nn.Module):
    def __init__(self, alphabet_size: int, width: int) -> None:
        super().__init__()
        self.characters = nn.Embedding(alphabet_size, width)
        self.positions = nn.Embedding(CONTEXT, width)
        self.layers = nn.Sequential(*(_Layer(width) for _ in range(LAYERS)), nn.LayerNorm(width))
        self.head = nn.Linear(width, alphabet_size)

    def forward(self, codes: torch.Tensor) -> torch.Tensor:
        return self.head(self.layers(self.characters(codes) + self.positions.weight[: codes.shape[1]]))


def new_model(corpus: Corpus, seed: int = 0, width: int = WIDTH) -> Transformer:
    torch.manual_seed(seed)
    return Transformer(len(corpus.alphabet), width)


def new_optimizer(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE)


def loss_on(model: nn.Module, batch: Batch) -> torch.Tensor:
    inputs, targets = batch
    return functional.cross_entropy(model(inputs).flatten(0, 1), targets.flatten())
