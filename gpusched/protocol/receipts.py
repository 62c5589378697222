"""Receipts: a caller's own copy of the Finished that is on its way through the scheduler.

The outputs are in shared memory already, so a context leaves that message beside them, and the
caller goes on two hops sooner. The first byte is the message's length. Once it is set, the job
never runs again, since its memory may have been reused.
"""

import ctypes
import mmap

from gpusched.protocol.codec import Decoder, encode
from gpusched.protocol.messages import Finished

SIZE = 256
_decoder = Decoder[Finished](Finished)


def write(address: int, finished: Finished) -> bool:
    """There is none for a job that has printed more than fits."""
    if fits := len(body := encode(finished)) < SIZE:
        ctypes.memmove(address + 1, body, len(body))
        ctypes.memset(address, len(body), 1)
    return fits


def read(memory: mmap.mmap, offset: int) -> Finished | None:
    if not (length := memory[offset]):
        return None
    return _decoder.decode(memory[offset + 1 : offset + 1 + length])
