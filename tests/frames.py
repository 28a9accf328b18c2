"""Just enough of the protocol to be a client that misbehaves."""

import hashlib
import hmac
import os
import struct
from pathlib import Path

from support import dial


def varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def message(**fields):
    """From fields such as `f3=7` and `f1=b"bytes"`, and `x2=7` for 64 fixed bits."""
    return b"".join(
        varint(int(name[1:]) << 3 | 1) + struct.pack("<Q", value)
        if name[0] == "x"
        else varint(int(name[1:]) << 3) + varint(value)
        if isinstance(value, int)
        else varint(int(name[1:]) << 3 | 2) + varint(len(value)) + value
        for name, value in fields.items()
    )


def frame(header, payload_bytes=0):
    start = b"SHWL" + struct.pack("<II", len(header), payload_bytes) + header
    return start + bytes(-len(start) % 64)


def pull(table, dim, count):
    return message(f20=message(f2=message(f1=table.encode(), f2=dim, f3=count)))


class Raw:
    """A connection past the handshake: with the default token, or as a federation's client."""

    def __init__(self, address, token=None):
        self.socket = dial(address)
        self.reader, ours = self.socket.makefile("rb"), bytes(16)
        key, verifier, participant = bytes(32), b"", {}
        if token is None:
            verifier = Path(os.environ["XDG_STATE_HOME"], "shardwell/token").read_bytes().strip()
        else:
            key = hashlib.sha256(token.encode()).digest()
            verifier = hashlib.sha256(key).digest()
            participant = {"f4": message(x1=int(token[:16], 16), x2=int(token[16:32], 16))}
        theirs = self.ask(frame(message(f2=message(f1=1, f2=1, f3=ours, **participant))))[6:22]
        signed = b"".join(struct.pack("<Q", len(it)) + it for it in (b"dialler", ours, theirs))
        proof = bytes(
            a ^ b for a, b in zip(hmac.digest(verifier, signed, "sha256"), key, strict=True)
        )
        self.welcome = self.ask(frame(message(f3=message(f1=proof))))

    def ask(self, data):
        """The header of the reply."""
        self.socket.sendall(data)
        length = struct.unpack("<4xI4x", self.reader.read(12))[0]
        return self.reader.read(length + -(12 + length) % 64)[:length]

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.reader.close()
        self.socket.close()
