"""Which bytes a job needs on another machine, and which it sends back.

The gateway keeps a mirror of each of a remote client's segments. A job's inputs are copied to it
before the job, and its outputs back before its result.
"""

from collections.abc import Iterable, Mapping
from mmap import mmap

from gpusched.errors import ProtocolError
from gpusched.protocol.jobs import ARRAY, OFFSET_BITS, Job, aligned
from gpusched.protocol.stream import Packet, Stream
from gpusched.ranges import Range, joined


def sources_of(rows: bytes, jobs: Iterable[Job] = ()) -> list[Range]:
    """In rows of ARRAY, and of these jobs' textures."""
    textures = (texture for job in jobs if job.extras for texture in job.extras.textures)
    return _places(rows, 2) + [(each.source, each.source + each.size) for each in textures]


def targets_of(rows: bytes) -> list[Range]:
    return _places(rows, 3)


def _places(rows: bytes, column: int) -> list[Range]:
    """With the padding between small arrays, so that neighbours stay neighbours."""
    return [
        (start, start + (aligned(row[1] + row[4]) if row[5] else row[1]))
        for row in ARRAY.iter_unpack(rows)
        if (start := row[column])
    ]


def view(segments: Mapping[int, mmap], start: int, end: int) -> memoryview:
    offset, memory = start & (1 << OFFSET_BITS) - 1, segments.get(start >> OFFSET_BITS)
    if memory is None or offset + end - start > len(memory):
        raise ProtocolError("A job names memory outside its client's segments.")
    return memoryview(memory)[offset : offset + end - start]


def post(stream: Stream, segments: Mapping[int, mmap], ranges: Iterable[Range]) -> None:
    for start, end in joined(ranges):
        stream.post_chunks(view(segments, start, end), start)


def store(chunk: Packet, segments: Mapping[int, mmap]) -> None:
    view(segments, chunk.place, chunk.place + len(chunk.payload))[:] = chunk.payload
