"""Lightning on psrt.

psrt run --workers 2 --servers 1 -- python examples/with_lightning.py
"""

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import psrt.torch as ps
from psrt.integrations.lightning import PsrtStrategy


class Autoencoder(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(256, 128), nn.GELU(), nn.Linear(128, 256))

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        return nn.functional.mse_loss(self.layers(batch[0]), batch[0])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), 3e-3)


def main() -> None:
    torch.manual_seed(0)
    signals, model = torch.randn(1024, 8) @ torch.randn(8, 256), Autoencoder()
    strategy = PsrtStrategy("rotate:bits=2")
    trainer = lightning.Trainer(
        strategy=strategy,
        devices=ps.local_size(),
        num_nodes=ps.size() // ps.local_size(),
        max_epochs=3,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    print(f"before: loss {model.training_step([signals]):.6f}")
    trainer.fit(model, DataLoader(TensorDataset(signals), batch_size=32))
    print(f"after: loss {model.training_step([signals]):.6f}")


if __name__ == "__main__":
    main()
