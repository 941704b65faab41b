"""A plain LoRA fine-tune of distilgpt2 on Python's reference manual. It takes all of Trainer's arguments."""

from pydoc_data.topics import topics

import peft
import torch
import transformers

MODEL, LENGTH, HELD_OUT = "distilbert/distilgpt2", 32, 16


def main() -> None:
    parser = transformers.HfArgumentParser(transformers.TrainingArguments)
    parser.set_defaults(max_steps=30, learning_rate=5e-4, per_device_train_batch_size=2, disable_tqdm=True)
    parser.set_defaults(ddp_find_unused_parameters=False, use_cpu=not torch.cuda.is_available(), save_strategy="no")
    (arguments,) = parser.parse_args_into_dataclasses()
    transformers.set_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    tokens = torch.tensor(tokenizer(" ".join(" ".join(topics.values()).split()), verbose=False)["input_ids"])
    rows = tokens.unfold(0, LENGTH, LENGTH)
    rows = rows[torch.randperm(len(rows))]
    adapters = peft.LoraConfig(r=8, target_modules="all-linear", fan_in_fan_out=True, task_type="CAUSAL_LM")
    model = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(MODEL), adapters)
    samples = [{"input_ids": row, "labels": row} for row in rows[HELD_OUT:]]
    trainer = transformers.Trainer(model, arguments, train_dataset=samples)
    trainer.train(arguments.resume_from_checkpoint)
    held_out = rows[:HELD_OUT].to(model.device)
    with torch.no_grad():
        print(f"held-out loss {model.eval()(held_out, labels=held_out).loss.item()}\n", end="")


if __name__ == "__main__":
    main()
