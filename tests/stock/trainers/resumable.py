"""Stock scripts that evaluate, save and resume: `resumable.py KIND [resume]`. Every rank evaluates on the same rows."""

import json
import os
import sys
from pathlib import Path

import language
import torch
import torch.distributed as dist

STEPS, EVERY, BATCH = 120, 30, 4
RESUMES = sys.argv[2:] == ["resume"]
ROWS = language.rows(16 + STEPS * BATCH * 4)
ROWS = ROWS[torch.randperm(len(ROWS), generator=torch.Generator().manual_seed(0))]
HELD_OUT, TRAINED = ROWS[:16], ROWS[16:]
losses = {}


@torch.no_grad()
def evaluate(model, step):
    losses[step] = model(HELD_OUT, labels=HELD_OUT).loss.item()


def trainer():
    import peft
    import transformers

    class Evaluating(transformers.TrainerCallback):
        def on_train_begin(self, arguments, state, control, model, **_):
            evaluate(model, state.global_step)

        def on_evaluate(self, arguments, state, control, model, **_):
            evaluate(model, state.global_step)

    def samples(rows):
        return [{"input_ids": row, "labels": row} for row in rows]

    adapters = peft.LoraConfig(r=64, target_modules="all-linear", task_type="CAUSAL_LM")
    model = peft.get_peft_model(language.model(), adapters)
    often = {"eval_strategy": "steps", "eval_steps": EVERY, "save_steps": EVERY, "max_steps": STEPS}
    rest = {"per_device_train_batch_size": BATCH, "learning_rate": 2e-3, "ddp_find_unused_parameters": False}
    arguments = transformers.TrainingArguments("saved", use_cpu=True, disable_tqdm=True, **often, **rest)
    data = {"train_dataset": samples(TRAINED), "eval_dataset": samples(HELD_OUT)}
    transformers.Trainer(model, arguments, callbacks=[Evaluating()], **data).train(
        f"saved/checkpoint-{2 * EVERY}" if RESUMES else None
    )
    dist.barrier()
    last = peft.load_peft_weights(f"saved/checkpoint-{STEPS}")
    torch.testing.assert_close(last, peft.get_peft_model_state_dict(model), rtol=0, atol=0)
    return model


def lightning():
    import lightning
    from torch.utils.data import DataLoader

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = language.model()

        def on_train_start(self):
            evaluate(self.net, self.global_step)

        def training_step(self, rows):
            return self.net(rows, labels=rows).loss

        def validation_step(self, rows):
            evaluate(self.net, self.global_step)

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), 5e-4)

    saving = lightning.pytorch.callbacks.ModelCheckpoint("saved", "{step}", save_top_k=-1, enable_version_counter=False)
    quiet = {"logger": False, "enable_progress_bar": False, "num_sanity_val_steps": 0}
    length = {"max_epochs": STEPS // EVERY, "limit_train_batches": EVERY}
    lightning.Trainer(strategy="ddp", devices=1, num_nodes=2, callbacks=[saving], **length, **quiet).fit(
        module := Module(),
        DataLoader(TRAINED, BATCH, shuffle=True),
        DataLoader(HELD_OUT, len(HELD_OUT)),
        ckpt_path=f"saved/step={2 * EVERY}.ckpt" if RESUMES else None,
    )
    dist.barrier()
    torch.testing.assert_close(
        torch.load(f"saved/step={STEPS}.ckpt")["state_dict"], module.state_dict(), rtol=0, atol=0
    )
    return module


def hsdp():
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
    from torch.distributed.fsdp import fully_shard

    mesh = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
    model = language.model()
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh, reshard_after_forward=True)
    optimizer, first = torch.optim.AdamW(model.parameters(), 5e-4), 2 * EVERY * RESUMES

    def state():
        return dict(zip(("model_state_dict", "optim_state_dict"), get_state_dict(model, optimizer), strict=True))

    if RESUMES:
        dcp.load(loaded := state(), checkpoint_id=f"saved/{first}")
        set_state_dict(model, optimizer, **loaded)
    evaluate(model, first)
    for step in range(first + 1, STEPS + 1):
        rows = TRAINED.view(STEPS, 4, BATCH, -1)[step - 1, dist.get_rank()]
        model(rows, labels=rows).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step(), optimizer.zero_grad()
        if step % EVERY == 0:
            evaluate(model, step)
            dcp.save(state(), checkpoint_id=f"saved/{step}")
    return model


language.save_weights(globals()[sys.argv[1]]())
Path(f"losses.{os.environ['RANK']}").write_text(json.dumps(losses))
