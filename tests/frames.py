"""Just enough of the protocol to be a client that misbehaves."""

import hmac
import struct

from support import dial


def varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def message(**fields):
    """From fields such as `f3=7` and `f1=b"bytes"`."""
    return b"".join(
        varint(int(name[1:]) << 3) + varint(value)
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
    """A connection to a server without a token, past the handshake."""

    def __init__(self, address):
        self.socket = dial(address)
        self.reader, ours = self.socket.makefile("rb"), bytes(16)
        theirs = self.ask(frame(message(f2=message(f1=1, f2=1, f3=ours))))[6:22]
        signed = b"".join(struct.pack("<Q", len(it)) + it for it in (b"dialler", ours, theirs))
        self.ask(frame(message(f3=message(f1=hmac.digest(b"", signed, "sha256")))))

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
