"""Trains with DeepSpeed's ZeRO and three parameter groups, and prints what the probe found as JSON."""

import json
import sys

import deepspeed
import torch
import torch.distributed as dist
from gloo import shut_down
from torch import nn

from firstfault_probe import probe

STEPS, BAD_STEP = 8, 6
STAGE_2 = {"stage": 2, "reduce_bucket_size": 1000}
SETUPS = {
    "stage 2": {"zero_optimization": STAGE_2},
    "stage 2, accumulating": {"zero_optimization": STAGE_2, "gradient_accumulation_steps": 2},
    "stage 2, fp16": {"zero_optimization": STAGE_2, "fp16": {"enabled": True, "initial_scale_power": 18}},
    "stage 3": {"zero_optimization": {"stage": 3, "sub_group_size": 10, "reduce_bucket_size": 1000}},
}


def train(setup, bad_step=None):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 1))
    optimizer = torch.optim.AdamW([{"params": layer.parameters()} for layer in model])
    config = {"train_micro_batch_size_per_gpu": 4, **setup}
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    torch.manual_seed(dist.get_rank())
    losses = []
    while engine.global_steps < STEPS:
        batch = torch.randn(4, 8).to(model[0].weight.dtype)
        if engine.global_steps + 1 == bad_step:
            batch[0, 0] = torch.nan
        loss = engine(batch).float().square().mean()
        engine.backward(loss)
        engine.step()
        losses.append(loss.item())
    engine.destroy()
    return losses, engine.skipped_steps


def main():
    found = {}
    for name, setup in SETUPS.items():
        unprobed = train(setup)
        for mode in ("full", "light"):
            with probe(light=mode == "light") as healthy:
                is_same = train(setup) == unprobed
            with probe(light=mode == "light", keep_going=True) as faulty:
                train(setup, BAD_STEP)
            found[f"{name}, {mode}"] = {
                "same": is_same,
                "skipped": unprobed[1],
                "steps": healthy.run.steps.current - 1,
                "records": len(healthy.records),
                "first fault": [faulty.records[0].kind, faulty.records[0].step],
            }
    sys.stdout.write("\n" + json.dumps(found) + "\n")


deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # gloo will do, and this takes a minute to compile
deepspeed.get_accelerator().is_fp16_supported = lambda: True  # on any CPU, if slowly
deepspeed.init_distributed("gloo")
main()
deepspeed.utils.groups._WORLD_GROUP = None  # DeepSpeed has no call that lets go of it
shut_down()
