"""rank-dependent-collective and rank-dependent-parameters."""

import subprocess
import sys

import pytest

from lint.project import lint, marked_lines, rule_named, warned_lines

HEAD = """\
        import os
        import torch
        import torch.distributed as dist
        from torch import nn
        from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
        from torch.nn.parallel import DistributedDataParallel as DDP
"""
COLLECTIVE = {
    "early return": """
        def save(rank, loss):
            if rank != 0:
                return
            dist.barrier()  # here
    """,
    "through a flag and a helper": """
        def average(value):
            if dist.is_initialized():
                dist.all_reduce(value)
            return value
        lead = int(os.environ["RANK"]) == 0
        for step in range(100):
            if lead and step % 10 == 0:
                print(average(torch.ones(1)))  # here
    """,
    "accelerate": """
        def finish(accelerator):
            if accelerator.is_main_process:
                accelerator.wait_for_everyone()  # here
    """,
    "state_dict of an FSDP model": """
        model = FSDP(nn.Linear(4, 4))
        if dist.get_rank() == 0:
            torch.save(model.state_dict(), "model.pt")  # here
    """,
    "in both branches": """
        def share(rank, value):
            if rank == 0:
                dist.gather(value, [value, value])
            else:
                dist.gather(value)
    """,
    "rank 0 goes first": """
        def download(args):
            if args.local_rank not in [-1, 0]:
                dist.barrier()
            print("downloading")
            if args.local_rank == 0:
                dist.barrier()
    """,
    "a test for being distributed": """
        def wait(args):
            if args.local_rank != -1:
                dist.barrier()
            if args.rank >= 0:
                dist.barrier()
    """,
    "its own group": """
        def wait(rank, group):
            if rank < 2:
                dist.barrier(group)
    """,
    "helper whose collective is optional": """
        def log(value, average=False):
            if average:
                dist.all_reduce(value)
        if dist.get_rank() == 0:
            log(torch.ones(1))
    """,
    "the others run code out of view": """
        def serve(rank, worker, value):
            if rank == 0:
                dist.broadcast(value, 0)
            else:
                worker.listen()
    """,
    "barrier after the branch": """
        def save(rank):
            if rank == 0:
                print("saving")
            dist.barrier()
    """,
    "constant arguments": """
        from contextlib import contextmanager
        @contextmanager
        def first(rank):
            if rank not in (-1, 0):
                dist.barrier()
            yield
            if rank == 0:
                dist.barrier()
        def load(rank=-1):
            with first(rank):
                return []
        def log(value, *, mode="local"):
            if mode != "local":
                dist.all_reduce(value)
        rank = dist.get_rank()
        load(rank)
        if rank == 0:
            load()
            load(rank=-1)
            log(1)
            log(1, mode="mean")  # here
    """,
    "a helper that goes first, on one rank": """
        def first(rank):
            if rank != 0:
                dist.barrier()
            if rank == 0:
                dist.barrier()
        rank = dist.get_rank()
        first(rank)
        if rank == 0:
            first(rank)  # here
    """,
    "every caller switches it off": """
        def report(value, average):
            if dist.get_rank() == 0 and average:
                dist.all_reduce(value)
        report(1, False)
    """,
    "correlated flags": """
        def score(args, value):
            sharded = args.fsdp and args.world_size > 1
            alone = not sharded
            if alone and dist.get_rank() != 0:
                return
            if args.fsdp:
                dist.broadcast(value, 0)
            if not args.fsdp:
                dist.barrier()  # here
    """,
    "flags that may be related": """
        def score(self, value):
            if self.rank == 0 or self.everywhere:
                if self.gathers:
                    dist.all_reduce(value)
    """,
    "a flag that is handed on": """
        def score(value, together):
            if together:
                dist.all_reduce(value)
        def main(args):
            if args.rank == 0 or args.shared:
                score(1, args.shared)
            if args.rank == 0 and args.shared:
                score(1, args.shared)  # here
    """,
    "the test of the rank is an argument": """
        def score(value, verbose):
            if verbose:
                dist.all_reduce(value)
        score(1, dist.get_rank() == 0)  # here
    """,
    "the others wait in a helper": """
        def wait():
            if dist.get_rank() > 0:
                dist.barrier()
        def main():
            wait()
            if dist.get_rank() == 0:
                dist.barrier()
    """,
    "a group that is left at its default": """
        def mean(value, group=None):
            if dist.get_world_size() < 2:
                return
            dist.all_reduce(value, group=group)
        if dist.get_rank() == 0:
            mean(1, dist.new_group([0]))
            mean(1)  # here
    """,
    "FSDP or DDP": """
        def main(args, model):
            if dist.get_rank() == 0:
                print(model.state_dict())
            if args.mode == "big":
                model = FSDP(model)
            if args.mode == "small" and dist.get_rank() == 0:
                torch.save(model.state_dict(), "a")
            if not isinstance(model, FSDP) and dist.get_rank() == 0:
                torch.save(model.state_dict(), "a")
            if args.save and dist.get_rank() == 0:
                torch.save(model.state_dict(), "a")  # here
    """,
    "an FSDP model that is handed to a saver": """
        def save(model):
            if dist.get_rank() == 0:
                torch.save(model.state_dict(), "a")  # here
        def save_plain(model):
            if dist.get_rank() == 0:
                torch.save(model.state_dict(), "a")
        save(FSDP(nn.Linear(4, 4)))
        save_plain(DDP(nn.Linear(4, 4)))
    """,
    "torch's hidden collectives": """
        import torch.distributed.checkpoint as dcp
        from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
        from torch.distributed.fsdp import fully_shard
        model = fully_shard(nn.Linear(4, 4))
        if dist.get_rank() == 0:
            state = model.state_dict()
            get_model_state_dict(model)
            get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))  # here
            state["weight"].full_tensor()  # here
            dcp.save(state, checkpoint_id="a")  # here
            dcp.save(state, checkpoint_id="a", no_dist=True)
            DDP(nn.Linear(4, 4))  # here
            with FSDP.summon_full_params(model):  # here
                pass
    """,
    "accelerate without sharding": """
        from accelerate import Accelerator
        runner = Accelerator()
        if runner.is_main_process:
            runner.save_state("a")
            runner.get_state_dict(None)
            runner.gather_for_metrics(1)  # here
    """,
    "accelerate with DeepSpeed": """
        from accelerate import Accelerator, DeepSpeedPlugin
        runner = Accelerator(deepspeed_plugin=DeepSpeedPlugin(zero_stage=2))
        if runner.is_main_process or runner.distributed_type == "DEEPSPEED":
            runner.save_state("a")
        if runner.is_main_process:
            runner.get_state_dict(None)
            runner.save_state("a")  # here
    """,
    "a Trainer": """
        from transformers import Trainer, TrainingArguments
        trainer = Trainer(args=TrainingArguments())
        if trainer.is_world_process_zero():
            trainer.save_model()
            trainer.evaluate()  # here
    """,
    "a Trainer with FSDP": """
        from transformers import Trainer, TrainingArguments
        trainer = Trainer(args=TrainingArguments(fsdp="full_shard"))
        if trainer.is_world_process_zero():
            trainer.save_model()  # here
    """,
    "a Trainer that expects FSDP": """
        from transformers import Trainer
        def finish(trainer: Trainer):
            if trainer.is_fsdp_enabled:
                trainer.accelerator.state.fsdp_plugin.set_state_dict_type("FULL_STATE_DICT")
            if trainer.args.local_rank == 0:
                trainer.save_model()  # here
    """,
    "DeepSpeed": """
        import deepspeed
        engine, *_ = deepspeed.initialize(model=nn.Linear(4, 4))
        if engine.global_rank == 0:
            engine.save_checkpoint("a")  # here
    """,
    "Lightning and torchmetrics": """
        import lightning as L
        import torchmetrics
        from lightning.pytorch.utilities import rank_zero_only
        class Net(L.LightningModule):
            def __init__(self):
                self.score = torchmetrics.MeanMetric().to("cuda")
            def on_validation_epoch_end(self):
                if self.trainer.is_global_zero:
                    self.log("a", 1)
                    self.log("a", 1, sync_dist=True, rank_zero_only=True)
                    self.log("a", 1, sync_dist=True)  # here
                    self.all_gather(1)  # here
                    self.score.compute()  # here
            @rank_zero_only
            def keep(self):
                self.trainer.save_checkpoint("a")  # here
    """,
}
PARAMETERS = {
    "made in __init__": """
        class Net(nn.Module):
            def __init__(self, me):
                super().__init__()
                if me == 0:
                    self.probe = nn.Linear(4, 1)  # here
        DDP(Net(dist.get_rank()))
    """,
    "sized": """
        rank = int(os.environ["LOCAL_RANK"])
        FSDP(nn.Sequential(nn.Linear(4, 4 + rank)))  # here
    """,
    "frozen": """
        model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
        if dist.get_rank() != 0:
            model[0].weight.requires_grad = False  # here
        DDP(model)
    """,
    "LoRA's rank": """
        class Adapter(nn.Module):
            def __init__(self, rank):
                super().__init__()
                if rank > 0:
                    self.down = nn.Linear(4, rank)
        def main(args):
            DDP(Adapter(args.rank))
    """,
    "both branches": """
        model = nn.Sequential()
        if dist.get_rank() == 0:
            model.head = nn.Linear(4, 4)
        else:
            model.head = nn.Linear(4, 4, device="meta")
        FSDP(model, sync_module_states=True)
    """,
    "a pipeline stage, never wrapped": """
        model = nn.Sequential()
        if dist.get_rank() == 0:
            model.embed = nn.Embedding(4, 4)
    """,
    "on its device": """
        rank = dist.get_rank()
        DDP(nn.Linear(4, 4, device=rank))
    """,
}
CASES = {"rank-dependent-collective": COLLECTIVE, "rank-dependent-parameters": PARAMETERS}


@pytest.mark.parametrize(("rule", "name"), [(rule, name) for rule in CASES for name in CASES[rule]])
def test_where_it_warns(tmp_path, rule, name):
    source = HEAD + CASES[rule][name]
    assert warned_lines(tmp_path, source, rule) == marked_lines(source)


# Forked, so that torch is imported once for all four jobs.
JOBS = """
import os, socket, sys
import torch.distributed, torch.nn.parallel, torch._dynamo

for path in sys.argv[1:]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    ranks = []
    for rank in "01":
        if (pid := os.fork()) == 0:
            os.environ.update(RANK=rank, WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
            exec(open(path).read())
            os._exit(0)
        ranks.append(pid)
    print("failed" if any([os.waitpid(pid, 0)[1] for pid in ranks]) else "finished", flush=True)
"""


def test_the_bad_examples_fail_on_two_ranks_and_the_good_ones_finish(tmp_path):
    rules = [rule_named(name) for name in CASES]
    files = {f"{kind}_{n}.py": getattr(rule, kind) for n, rule in enumerate(rules) for kind in ("bad", "good")}
    assert [finding.rule for finding in lint(tmp_path, files)] == list(CASES)
    done = subprocess.run(
        [sys.executable, "-c", JOBS, *files], cwd=tmp_path, capture_output=True, text=True, check=True
    )
    assert [word for word in done.stdout.split() if word.isalpha()] == ["failed", "finished"] * 2
    assert "DDP expects same model across all ranks" in done.stderr
