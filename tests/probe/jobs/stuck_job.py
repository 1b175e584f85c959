"""Three spawned ranks, of which one does not reach the barrier while a file is locked."""

import ctypes
import fcntl
import sys

import torch.distributed as dist
import torch.multiprocessing


def load_batch(lock_path):
    with open(lock_path) as lock:
        print("stuck", flush=True)
        ctypes.PyDLL(None).flock(lock.fileno(), fcntl.LOCK_EX)  # waits in C, and holds the GIL meanwhile


def main(rank, store, lock_path):
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=3)
    if rank == 1:
        load_batch(lock_path)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.spawn(main, tuple(sys.argv[1:]), nprocs=3)
