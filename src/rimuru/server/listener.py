"""The socket that the server listens on."""

import errno
import socket
from contextlib import suppress

from rimuru.errors import StartupError

# For a client that takes none of its reply, or sends none of its body. It is long because a slow reader
# shows no progress until it has emptied much of its own buffer.
STALL_SECONDS = 300.0


def listen(host: str, port: int) -> socket.socket:
    try:
        # A name with both kinds of address, such as localhost, gets its IPv4 one.
        family, _, _, _, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
        listener = socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise StartupError(
                f"Port {port} on {host} is in use: stop what listens there, or choose another with --port"
            ) from None
        raise StartupError(
            f"Cannot listen on {host!r}, port {port} ({error}): check --host and --port"
        ) from None
    # Connections inherit this. Without it a token may wait 40 ms for the one before to be acknowledged.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if hasattr(socket, "TCP_USER_TIMEOUT"):
        # The kernel then resets a client that stops reading or vanishes, which aborts its request.
        with suppress(OSError):  # not every sandbox has it
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(STALL_SECONDS * 1000))
    return listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if listener.family == socket.AF_INET6 else f"http://{host}:{port}"
