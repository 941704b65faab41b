"""Fine-tunes distilgpt2 on Python's reference manual with Hugging Face's Trainer.

psrt run --workers 2 --servers 1 -- python examples/with_transformers.py
"""

import argparse
import tempfile
from pydoc_data.topics import topics

import torch
import transformers

import psrt.torch as ps
from psrt.integrations.transformers import PsrtCallback

MODEL, LENGTH, HELD_OUT = "distilbert/distilgpt2", 64, 8


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--compression", default="rotate:bits=2")
    options = parser.parse_args()

    ps.init()  # under psrt's own launchers, before TrainingArguments, which then adopts psrt's process group
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    tokens = torch.tensor(tokenizer(" ".join(" ".join(topics.values()).split()), verbose=False)["input_ids"])
    rows = tokens.unfold(0, LENGTH, LENGTH)
    rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]
    samples = [{"input_ids": row, "labels": row} for row in rows[HELD_OUT:]]
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL)

    def report(when: str) -> None:
        held_out = rows[:HELD_OUT].to(model.device)
        with torch.no_grad():
            print(f"{when}: loss {model.eval()(held_out, labels=held_out).loss:.6f}")

    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            max_steps=options.steps,
            learning_rate=1e-4,
            per_device_train_batch_size=2,
            ddp_find_unused_parameters=False,
            use_cpu=not torch.cuda.is_available(),
            save_strategy="no",
            disable_tqdm=True,
        )
        trainer = transformers.Trainer(
            model, arguments, train_dataset=samples, callbacks=[PsrtCallback(options.compression)]
        )
        report("before")
        trainer.train()
        report("after")


if __name__ == "__main__":
    main()
