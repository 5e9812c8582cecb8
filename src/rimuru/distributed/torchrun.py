"""Links between ranks that `torchrun` started. Only the functions that connect them import torch."""

import os
import secrets
import socket

from rimuru.distributed.rendezvous import PATIENCE, Rendezvous
from rimuru.errors import StartupError

_GREETING_SECONDS = 5
_TICKET_BYTES = 16
# A machine that falls silent counts as gone after 8 s, whether or not anything is being sent to it.
_TCP_OPTIONS = {
    "TCP_NODELAY": 1,
    "TCP_KEEPIDLE": 2,
    "TCP_KEEPINTVL": 1,
    "TCP_KEEPCNT": 6,
    "TCP_USER_TIMEOUT": 8000,
}


def own_rank(size: int) -> int | None:
    """None unless `torchrun` started several processes. `size` is the number that the settings ask for."""
    if "TORCHELASTIC_RUN_ID" not in os.environ or (started := int(os.environ.get("WORLD_SIZE", 1))) == 1:
        return None
    if started != size:
        raise StartupError(
            f"--tensor-parallel-size is {size}, but torchrun started {started} processes: make it "
            "--nnodes times --nproc-per-node"
        )
    return int(os.environ["RANK"])


def rendezvous() -> Rendezvous:
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        raise StartupError("torchrun does not share its store: start it with --rdzv-backend static or c10d")
    prefix = f"rimuru/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
    return Rendezvous(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), prefix)


def accept_followers(rendezvous: Rendezvous, size: int) -> dict[int, socket.socket]:
    """Listens until all have come. A ticket from the store tells them from stray connections."""
    store, connections = rendezvous.store("links"), dict[int, socket.socket]()
    tickets = {secrets.token_bytes(_TICKET_BYTES): rank for rank in range(1, size)}
    with _listen(rendezvous) as listener:
        listener.settimeout(PATIENCE.total_seconds())
        for ticket, rank in tickets.items():
            store.set(str(rank), f"{listener.getsockname()[1]} {ticket.hex()}")
        while tickets:
            try:
                connection, _ = listener.accept()
            except TimeoutError:
                raise StartupError(
                    f"ranks {sorted(tickets.values())} did not reach {rendezvous.host} in {PATIENCE}: see "
                    "their logs, and check that no firewall stands between the machines"
                ) from None
            if (ticket := _greeting(connection)) in tickets:
                connections[tickets.pop(ticket)] = _tuned(connection)
            else:
                connection.close()
    return connections


def reach_leader(rendezvous: Rendezvous, rank: int) -> socket.socket:
    try:
        port, ticket = rendezvous.store("links").get(str(rank)).decode().split()
        connection = socket.create_connection((rendezvous.host, int(port)), _GREETING_SECONDS)
        connection.sendall(bytes.fromhex(ticket))
    except (OSError, RuntimeError) as error:
        raise StartupError(
            f"cannot reach rank 0 on {rendezvous.host} ({str(error).splitlines()[0]}): see its log, and "
            "check that no firewall stands between the machines"
        ) from None
    return _tuned(connection)


def _listen(rendezvous: Rendezvous) -> socket.socket:
    if rendezvous.is_local:
        family, *_, address = socket.getaddrinfo(rendezvous.host, 0, type=socket.SOCK_STREAM)[0]
        return socket.create_server(address, family=family)
    # A machine's own name may stand for loopback on that machine alone.
    both = socket.has_dualstack_ipv6()
    return socket.create_server(
        ("", 0), family=socket.AF_INET6 if both else socket.AF_INET, dualstack_ipv6=both
    )


def _greeting(connection: socket.socket) -> bytes:
    connection.settimeout(_GREETING_SECONDS)
    try:
        return connection.recv(_TICKET_BYTES)
    except OSError:
        return b""


def _tuned(connection: socket.socket) -> socket.socket:
    connection.settimeout(None)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _TCP_OPTIONS.items():
        if hasattr(socket, name):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return connection
