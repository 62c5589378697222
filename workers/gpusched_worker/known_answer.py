"""The test that every context passes before it takes a job."""

from array import array

from gpusched.protocol.messages import Cause
from gpusched_worker.device import Device, Ruined

_WORDS = 2048


def stirred(word: int) -> int:
    """What `stir` in builtin.ptx does, with integer and with exact floating-point arithmetic."""
    return (word * 1664525 + (word & 0xFFF) ** 2 + 1013904223) & 0xFFFF_FFFF


def run_test(device: Device) -> None:
    words = array("I", (index * 2654435761 & 0xFFFF_FFFF for index in range(_WORDS)))
    expected, host, size = array("I", map(stirred, words)), words.buffer_info()[0], 4 * _WORDS
    stream, done = device.new_stream(), device.new_event()
    address = device.allocate(size, stream)
    device.copy(address, host, size, stream)
    device.stir(address, _WORDS, stream)
    device.copy(host, address, size, stream)
    device.free(address, stream)
    device.record(done, stream)
    while not device.reached(done):
        pass
    if words != expected:
        raise Ruined(Cause.CARD_MEMORY, "it gave a wrong answer to a known-answer kernel.")
