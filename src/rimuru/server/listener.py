"""The socket that the server listens on, and the connections that it accepts."""

import errno
import socket
from contextlib import suppress

import h11
from uvicorn.protocols.http.h11_impl import H11Protocol

from rimuru.errors import StartupError

# For a client that takes none of its reply, or sends none of its body. It is long because a slow reader
# shows no progress until it has emptied much of its own buffer.
STALL_SECONDS = 300.0
# Clients must close an idle connection first, or a request could meet the server's close. Go keeps one for
# 90 s, OkHttp for 300 s and Google's load balancers for 600 s.
IDLE_SECONDS = 620
_MAX_PIPELINED_BYTES = 1 << 18


class HttpConnection(H11Protocol):
    """uvicorn would choose httptools wherever that is installed, which loses the body of an offer of h2c.

    It also stops reading behind a pipelined request, and would then miss that the client has closed.
    """

    def data_received(self, data: bytes) -> None:
        if self._has_whole_request() and len(self.conn.trailing_data[0]) > _MAX_PIPELINED_BYTES:
            self.cycle.keep_alive = False  # HTTP has the client send again what was not answered
        elif self.conn.their_state is not h11.MUST_CLOSE:
            super().data_received(data)

    def handle_events(self) -> None:
        super().handle_events()
        if self._has_whole_request():
            self.flow.resume_reading()

    def _has_whole_request(self) -> bool:
        return self.conn.their_state in (h11.DONE, h11.MIGHT_SWITCH_PROTOCOL)

    def _get_upgrade(self) -> None:
        """An offer is passed over, without uvicorn's two warnings for each request."""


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
