import torch

import psrt.torch as ps

ps.init()
x = torch.tensor([1.0, -2.0, 3.0, -9.0, 4.0]).repeat(8192)
assert torch.equal(ps.push_pull(x, name="x", compression="median:feedback=0"), 3 * x.sign())
