"""What ranks accept from the network."""

import pickle
import socket
import struct
from contextlib import closing
from pathlib import Path

import pytest

from rimuru.distributed.links import Links
from rimuru.errors import EngineError


class Trap:
    """Leaves a file if it is unpickled."""

    def __init__(self, mark):
        self._mark = mark

    def __reduce__(self):
        return Path.touch, (self._mark,)


@pytest.mark.parametrize("rank", [0, 1])
def test_a_pickle_from_the_network_ends_the_link_and_never_runs(tmp_path, rank):
    data, mark = pickle.dumps(Trap(tmp_path / "mark")), tmp_path / "mark"
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        socket.create_connection(listener.getsockname()) as stranger,
        closing(Links(rank, {1 - rank: listener.accept()[0]})) as links,
    ):
        stranger.sendall(struct.pack("!I", len(data)) + data)
        stranger.shutdown(socket.SHUT_WR)
        with pytest.raises(EngineError):
            while True:
                links.receive(1 - rank)
    assert not mark.exists()
    pickle.loads(data)
    assert mark.exists()
