"""A plain Accelerate script."""

import task
import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader

STEPS = 60


def main() -> None:
    accelerator, model = Accelerator(cpu=not torch.cuda.is_available()), task.new_model()
    batches = DataLoader(task.dataset(STEPS * task.BATCH * accelerator.num_processes), task.BATCH)
    optimizer = torch.optim.AdamW(model.parameters(), task.LEARNING_RATE)
    wrapped, optimizer, batches = accelerator.prepare(model, optimizer, batches)
    for (rows,) in batches:
        accelerator.backward(task.loss_on(wrapped, rows))
        optimizer.step()
        optimizer.zero_grad()
    task.report(model)
    accelerator.end_training()


if __name__ == "__main__":
    main()
