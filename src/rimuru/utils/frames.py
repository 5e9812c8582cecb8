"""Messages between two of our own processes: pickles, each after its length."""

import pickle
import struct

HEADER = struct.Struct("!I")


def frame(message: object) -> bytes:
    data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return HEADER.pack(len(data)) + data
