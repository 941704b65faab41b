"""TRL's supervised fine-tuning, with gradient accumulation."""

import datasets
import language
import transformers
import trl

tokenizer = transformers.ByT5Tokenizer()
samples = datasets.Dataset.from_dict({"text": [language.TEXT[n : n + 40] for n in range(0, 40 * 400, 40)]})
settings = {"max_steps": 20, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 4, "save_steps": 10}
settings |= {"optim": "sgd", "learning_rate": 0.1, "use_cpu": True, "bf16": False, "disable_tqdm": True}
arguments = trl.SFTConfig("runs", loss_type="nll", **settings)
trainer = trl.SFTTrainer(language.model(len(tokenizer)), arguments, train_dataset=samples, processing_class=tokenizer)
trainer.train()
language.save_weights(trainer.model)
