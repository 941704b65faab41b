"""Trains with a checkpoint halfway, resumes from it, and prints digests. With "explicit", through psrt.integrations."""

import hashlib
import sys
from pathlib import Path

import lightning
import torch
import transformers
from torch import nn
from torch.utils.data import DataLoader

folder, is_explicit = Path(sys.argv[1]), "explicit" in sys.argv
rows = torch.randn(64, 256, generator=torch.Generator().manual_seed(0))


class Autoencoder(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(256, 128), nn.GELU(), nn.Linear(128, 256))

    def forward(self, inputs):
        return {"loss": nn.functional.mse_loss(self.layers(inputs), inputs)}

    def training_step(self, batch):
        return self(batch)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 1e-2)


def with_trainer(resumes):
    options = {"save_steps": 4, "disable_tqdm": True, "use_cpu": True, "ddp_find_unused_parameters": False}
    arguments = transformers.TrainingArguments(
        folder, max_steps=8, per_device_train_batch_size=2, gradient_accumulation_steps=2, learning_rate=1e-2, **options
    )
    model, samples = Autoencoder(), [{"inputs": row} for row in rows]
    callbacks = [PsrtCallback("topk")] if is_explicit else []
    trainer = transformers.Trainer(model, arguments, train_dataset=samples, callbacks=callbacks)
    trainer.train(str(folder / "checkpoint-4") if resumes else None)
    return model


def with_lightning(resumes):
    every_epoch = lightning.pytorch.callbacks.ModelCheckpoint(folder, "{epoch}", save_top_k=-1)
    strategy, model = PsrtStrategy("topk") if is_explicit else "ddp", Autoencoder()
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(strategy=strategy, devices=1, num_nodes=2, max_epochs=2, callbacks=every_epoch, **quiet)
    trainer.fit(model, DataLoader(rows, 8), ckpt_path=folder / "epoch=0.ckpt" if resumes else None)
    return model


if is_explicit:
    from psrt.integrations.lightning import PsrtStrategy
    from psrt.integrations.transformers import PsrtCallback

for train in (with_trainer, with_lightning):
    for resumes in (False, True):
        weights = nn.utils.parameters_to_vector(train(resumes).parameters())
        torch.distributed.barrier()
        print(f"\n{train.__name__} ended with {hashlib.sha1(weights.detach().numpy()).hexdigest()}\n", end="")
