"""The table from which a shard's kernel learns its place in the grid, and each block its rows.

A checked kernel gets *tagged* pointers: the top byte picks an entry of the table, which says where
the array's bytes really are and which of them a block may touch. The layout is mirrored in
checked_access.ptx and gpusched_shards.h.
"""

import struct

from gpusched.protocol.splits import MAX_ROW_ARRAYS, Rows, Shard

SYMBOL = "gpusched_shard"
# The first block, the whole grid, a 1 for the cut axis, the first slice, the note's address.
HEAD = struct.Struct("<10IQ16x")
# The tagged and the real address of byte 0, the bytes a slice, the size; then where slice 0's bytes
# start and how many they are, for loads and for stores.
_ENTRY = struct.Struct("<8q")
TABLE_BYTES = HEAD.size + (1 + MAX_ROW_ARRAYS) * _ENTRY.size
NOTE = struct.Struct(
    "<QQ"
)  # a refused access: its tagged address; twice its slice, plus 1 to write
NOTE_ROOM = 256
_TAG_SHIFT, _MIDDLE, _ANY = 56, 1 << 55, (1 << 63) - 1


def tagged(index: int) -> int:
    return index + 1 << _TAG_SHIFT | _MIDDLE


def untagged(address: int) -> tuple[int, int]:
    """The array's index, and the offset in it."""
    index = (address >> _TAG_SHIFT) - 1
    return index, address - tagged(index)


def pack(shard: Shard, note: int, arrays: list[tuple[int, int, Rows]]) -> bytes:
    """`arrays` has the real address of byte 0, the size and the rows of each that is checked."""
    along = [int(axis == shard.axis) for axis in range(3)]
    head = HEAD.pack(*(shard.first * a for a in along), *shard.grid, *along, shard.first, note)
    if not shard.is_checked:
        return head
    entries = [_ENTRY.pack(0, 0, 0, _ANY, 0, _ANY, 0, _ANY)]  # for all other pointers
    for index, (address, size, rows) in enumerate(arrays):
        loads = rows.first - rows.halo, rows.stride + 2 * rows.halo
        stores = rows.first, rows.stride
        entries.append(_ENTRY.pack(tagged(index), address, rows.stride, size, *loads, *stores))
    return b"".join([head, *entries]).ljust(TABLE_BYTES, b"\0")
