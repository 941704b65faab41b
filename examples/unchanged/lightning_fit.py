"""A plain Lightning script."""

import os

import lightning
import task
import torch
from torch.utils.data import DataLoader

STEPS = 60


class NextByte(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = task.new_model()

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        return task.loss_on(self.net, batch[0])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), task.LEARNING_RATE)


def main() -> None:
    size, devices = int(os.environ.get("WORLD_SIZE", 2)), int(os.environ.get("LOCAL_WORLD_SIZE", 2))
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(strategy="ddp", devices=devices, num_nodes=size // devices, max_epochs=1, **quiet)
    model = NextByte()
    trainer.fit(model, DataLoader(task.dataset(STEPS * task.BATCH * size), task.BATCH))
    task.report(model.net)


if __name__ == "__main__":
    main()
