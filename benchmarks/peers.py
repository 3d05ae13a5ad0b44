"""Sets up hpsearch and torch.distributed side by side."""

import os
import socket

import torch
import torch.distributed

import hpsearch.dist.torch as hvd
from tests.collectives.subjects import let_nccl_share_one_gpu


def connect(gpu):
    """Gives the device, and a function that waits for it."""
    if gpu:
        let_nccl_share_one_gpu()
        os.environ["HPSEARCH_COLLECTIVES"] = "nccl"
    hvd.init()
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = hvd.broadcast_object(f"tcp://127.0.0.1:{probe.getsockname()[1]}")
    torch.distributed.init_process_group(
        "nccl" if gpu else "gloo", address, rank=hvd.rank(), world_size=hvd.size()
    )
    if hvd.rank() == 0:
        where = torch.cuda.get_device_name() if gpu else f"{os.cpu_count()} cores"
        sharing = ", sharing one GPU" if "NCCL_HOSTID" in os.environ else ""
        print(f"{hvd.size()} ranks{sharing}; {where}; torch {torch.__version__}\n")
    return (hvd.device(), torch.cuda.synchronize) if gpu else (torch.device("cpu"), lambda: None)
