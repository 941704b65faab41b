"""Trains under the package pytorch_lightning, whose thread writes a checkpoint late, and then resumes from that."""

import hashlib
import time

import pytorch_lightning as pl
import torch
from pytorch_lightning.plugins.io import AsyncCheckpointIO, TorchCheckpointIO

from psrt.integrations.lightning import PsrtStrategy


class SlowDisk(TorchCheckpointIO):
    def save_checkpoint(self, *args, **kwargs):
        time.sleep(0.5)
        super().save_checkpoint(*args, **kwargs)


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net = torch.nn.Linear(256, 256)

    def training_step(self, _):
        x = torch.randn(8, 256, generator=torch.Generator().manual_seed(10 * self.global_step + self.global_rank))
        return (self.net(x) - x).square().mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)


for resumed_from in (None, "epoch=0-step=3.ckpt"):
    saving = pl.callbacks.ModelCheckpoint(".", save_top_k=0 if resumed_from else -1)
    options = {"logger": False, "enable_progress_bar": False, "plugins": AsyncCheckpointIO(SlowDisk())}
    trainer = pl.Trainer(
        strategy=PsrtStrategy("topk"), devices=1, num_nodes=2, max_epochs=2, callbacks=saving, **options
    )
    trainer.fit(model := Model(), [0] * 3, ckpt_path=resumed_from)
    trainer.strategy.barrier()
    print("ended with", hashlib.sha1(model.net.weight.detach().numpy()).hexdigest())
