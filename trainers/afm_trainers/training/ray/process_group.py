"""Forms the ranks' process group. Ray's own back end would listen on every address, and end a rank at SIGTERM."""

import signal
import socket
from datetime import timedelta
from typing import Any

import ray
import torch.distributed as dist
from ray.train.backend import Backend
from ray.train.torch import TorchConfig
from torch._C._distributed_c10d import TCPStore

from afm_trainers.core import sigterm

_TIMEOUT = timedelta(minutes=30)
_rendezvous_stores: list[Any] = []


class ProcessGroupConfig(TorchConfig):
    @property
    def backend_cls(self) -> type[Backend]:
        return _ProcessGroupBackend


class _ProcessGroupBackend(Backend):
    share_cuda_visible_devices = True  # NCCL needs to see a machine's other GPUs.

    def on_start(self, worker_group: Any, backend_config: Any) -> None:
        address, size = worker_group.execute_single(0, _listen), len(worker_group)
        ray.get(
            [
                worker_group.execute_single_async(rank, _join, backend_config.backend, address, rank, size)
                for rank in range(size)
            ]
        )


def _listen() -> tuple[str, int]:
    host = ray.util.get_node_ip_address()
    listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    port = listener.getsockname()[1]
    _rendezvous_stores.append(
        TCPStore(host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
    )
    return host, port


def _join(backend: str, address: tuple[str, int], rank: int, size: int) -> None:
    """Runs in the worker's main thread, where alone a signal's handler can be set."""
    signal.signal(signal.SIGTERM, lambda *_: sigterm.asked.set())
    store = TCPStore(*address, timeout=_TIMEOUT)
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=_TIMEOUT)
