"""Where the ranks find one another: a key-value store of `torch.distributed`, imported on first use."""

from __future__ import annotations

import socket
from datetime import timedelta
from typing import TYPE_CHECKING, NamedTuple

import psutil

if TYPE_CHECKING:
    from torch.distributed import Store

LOOPBACK = "127.0.0.1"
PATIENCE = timedelta(minutes=10)  # for a rank that lives but does not come, to a rendezvous or a collective


class Rendezvous(NamedTuple):
    host: str
    port: int
    prefix: str  # of every key

    @property
    def is_local(self) -> bool:
        return self.host in ("localhost", "::1") or self.host.startswith("127.")

    def store(self, topic: str) -> Store:
        import torch.distributed as dist

        client = dist.TCPStore(self.host, self.port, is_master=False, timeout=PATIENCE)
        return dist.PrefixStore(f"{self.prefix}/{topic}", client)


def host_rendezvous() -> tuple[Rendezvous, Store]:
    """For ranks on this machine. It lasts as long as the store that is returned."""
    import torch.distributed as dist

    listener = socket.create_server((LOOPBACK, 0))  # by itself the store would listen on every interface
    port = listener.getsockname()[1]
    store = dist.TCPStore(
        LOOPBACK, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    return Rendezvous(LOOPBACK, port, "rimuru"), store


def interface_variables(rendezvous: Rendezvous) -> dict[str, str]:
    """They keep gloo's and NCCL's own listeners on loopback, if the rendezvous is."""
    if not rendezvous.is_local:
        return {}
    interfaces = psutil.net_if_addrs().items()
    name = next(name for name, own in interfaces if any(each.address == LOOPBACK for each in own))
    return {"GLOO_SOCKET_IFNAME": name, "NCCL_SOCKET_IFNAME": name}
