"""A small Llama and some text, for the scripts beside this one."""

from pydoc_data.topics import topics

import torch
import transformers

TEXT = " ".join(" ".join(topics.values()).split())


def model(vocabulary=256):
    torch.manual_seed(0)
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2, "num_attention_heads": 4}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=vocabulary, use_cache=False, **sizes))


def rows(count, length=32):
    return torch.tensor(list(TEXT.encode()[: count * length])).view(count, length)


def save_weights(trained):
    parts = [getattr(p, "full_tensor", p.detach)().detach().flatten() for p in trained.parameters()]
    torch.save(torch.cat(parts), f"weights.{torch.distributed.get_rank()}")
