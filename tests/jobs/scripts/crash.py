import torch

import psrt
import psrt.torch as ps

model = ps.DistributedDataParallel(torch.nn.Linear(4, 4))
for step in range(5):
    loss = model(torch.ones(4)).sum()
    if step == 3 and ps.rank() == 1:
        raise KeyError("a bad batch")
    try:
        loss.backward()
    except psrt.PsrtError as error:
        print(f"caught {type(error).__name__}: {error}")
        break
