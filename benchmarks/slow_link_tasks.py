"""The training tasks of `benchmarks.local_steps`."""

from collections.abc import Iterator
from pydoc_data.topics import topics

import torch
from torch import nn
from torch.nn import functional

from psrt.demo import workload

_PRETRAINED = "sentence-transformers/all-MiniLM-L6-v2"
_TOKENS, _PASSAGES, _HELD_OUT = 32, 4, 256


class Characters:
    """The demo's transformer, from random weights."""

    def __init__(self) -> None:
        self._corpus = workload.Corpus()

    def model(self, seed: int) -> nn.Module:
        return workload.new_model(self._corpus, seed)

    def losses(self, model: nn.Module, rank: int, seed: int) -> Iterator[torch.Tensor]:
        return (workload.loss_on(model, batch) for batch in self._corpus.batches(rank, seed))

    def held_out_loss(self, model: nn.Module, share: slice) -> float:
        return self._corpus.held_out_loss(model, share)


class Topics:
    """A pretrained encoder learns which of Python's help topics a passage is from. Its word embeddings are frozen."""

    def __init__(self) -> None:
        from transformers import AutoTokenizer

        tokenizer, passages, labels = AutoTokenizer.from_pretrained(_PRETRAINED), [], []
        for label, title in enumerate(sorted(topics)):
            codes = torch.tensor(tokenizer(topics[title], add_special_tokens=False, verbose=False).input_ids)
            rows = codes[: len(codes) // _TOKENS * _TOKENS].view(-1, _TOKENS)
            passages.append(rows)
            labels += [label] * len(rows)
        self._passages, self._labels = torch.cat(passages), torch.tensor(labels)
        self._passages[:, 0] = tokenizer.cls_token_id
        order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
        self._held_out, self._training = order[:_HELD_OUT], order[_HELD_OUT:]

    def model(self, seed: int) -> nn.Module:
        from transformers import AutoModelForSequenceClassification, logging

        logging.set_verbosity_error()
        logging.disable_progress_bar()
        torch.manual_seed(seed)
        model: nn.Module = AutoModelForSequenceClassification.from_pretrained(_PRETRAINED, num_labels=len(topics))
        model.get_submodule("bert.embeddings.word_embeddings").requires_grad_(False)
        return model

    def _loss(self, model: nn.Module, rows: torch.Tensor) -> torch.Tensor:
        return functional.cross_entropy(model(self._passages[rows]).logits, self._labels[rows])

    def losses(self, model: nn.Module, rank: int, seed: int) -> Iterator[torch.Tensor]:
        generator = torch.Generator().manual_seed(1000 * seed + rank)
        while True:
            yield self._loss(
                model, self._training[torch.randint(len(self._training), (_PASSAGES,), generator=generator)]
            )

    def held_out_loss(self, model: nn.Module, share: slice) -> float:
        with torch.no_grad():
            return float(self._loss(model, self._held_out[share]))


TASKS: dict[str, type[Characters | Topics]] = {"characters": Characters, "topics": Topics}
