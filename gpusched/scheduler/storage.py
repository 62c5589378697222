"""The memory behind copies of resident arrays: slabs, each store's ledger, and what is valid."""

from gpusched.errors import DataLost
from gpusched.protocol.jobs import ALIGNMENT, Home, aligned
from gpusched.protocol.messages import Problem
from gpusched.ranges import Gaps, Range, Ranges
from gpusched.scheduler.events import CloseSlab, OpenSlab
from gpusched.scheduler.state import Array, Client, Copy, Slab, State, Store, Worker

_GRANULE = 2 << 20  # of a card's virtual memory
_SHARED_SLAB_BYTES = 16 << 20
_SMALL_BYTES = 4 << 20
_GONE = Problem.of(
    DataLost("A resident array was lost with its device. Fill it again with .set().")
)


def _charge(size: int) -> int:
    return aligned(size) if size <= _SMALL_BYTES else -(-size // _GRANULE) * _GRANULE


def new_array(client: Client, number: int, size: int, guard: int) -> Array:
    return Array(number, client, size, guard, (0, size), _charge(size + guard), Ranges(0, size))


def _room_for(array: Array, wanted: Range) -> Range:
    """A little more, so that a halo or a border that has moved needs no new copy."""
    spare = (wanted[1] - wanted[0]) // 32
    return max(wanted[0] - spare, 0) & -ALIGNMENT, min(wanted[1] + spare, array.size)


def charge_for(array: Array, wanted: Range) -> int:
    start, end = _room_for(array, wanted)
    return _charge(end - start + array.guard * (end == array.size))


def find(array: Array, store: Store, wanted: Range) -> Copy | None:
    """The store's largest copy with room for these bytes."""
    found = None
    for copy in array.copies:
        has_room = copy.store is store and copy.start <= wanted[0] and wanted[1] <= copy.end
        if has_room and (found is None or copy.charge > found.charge):
            found = copy
    return found


def allocate(state: State, array: Array, store: Store, wanted: Range) -> Copy:
    start, end = _room_for(array, wanted)
    charge, guard = charge_for(array, wanted), array.guard * (end == array.size)
    slab, offset = _find_gap(array, store, charge) or (_new_slab(state, array, store, charge), 0)
    home = Home(slab.id, slab.size, store is state.host, offset, end - start, start, guard)
    array.copies.append(copy := Copy(array, store, slab, home, charge, start, end))
    store.copies[copy] = None
    store.charge(array.client.user, charge)
    return copy


def _find_gap(array: Array, store: Store, charge: int) -> tuple[Slab, int] | None:
    if charge <= _SMALL_BYTES:
        for slab in store.shared_slabs.get(array.client, ()):
            if (offset := slab.gaps.take(charge)) is not None:
                return slab, offset
    return None


def _new_slab(state: State, array: Array, store: Store, charge: int) -> Slab:
    is_shared = charge <= _SMALL_BYTES
    size = _SHARED_SLAB_BYTES if is_shared else charge
    slab = Slab(next(state.ids), size, Gaps(size))
    slab.gaps.take(charge)
    if is_shared:
        store.shared_slabs.setdefault(array.client, []).append(slab)
    worker = store.id if isinstance(store, Worker) else None
    state.actions.append(OpenSlab(slab.id, array.client.user.name, worker))
    return slab


def landed(copy: Copy, wanted: Range) -> Ranges:
    """Those of these bytes that can be read from it now."""
    found = Ranges()
    for piece in copy.valid.within(*wanted):
        found.add(*piece)
    for move in copy.arriving:
        found.remove(*move.range)
    return found


def _unheld(array: Array, wanted: Range, without: Copy | None) -> Ranges:
    rest = array.zeros.lacking(*wanted)
    for copy in array.copies:
        if copy is not without and copy.start < wanted[1] and wanted[0] < copy.end:
            for piece in landed(copy, wanted):
                rest.remove(*piece)
    return rest


def only_in(copy: Copy) -> list[Range]:
    """What dropping it would lose."""
    return [piece for held in copy.valid for piece in _unheld(copy.array, held, copy)]


def note_if_gone(array: Array) -> None:
    rest = _unheld(array, array.whole, None)
    for copy in array.copies:
        for piece in copy.valid:
            rest.remove(*piece)
    if rest:
        array.lost = array.lost or _GONE


def is_sharded(array: Array) -> bool:
    held = [copy.valid for copy in array.copies if copy.valid]
    return bool(held) and not any(valid.covers(*array.whole) for valid in held)


def claim(state: State, writer: Copy, written: Range, keeps_host_room: bool = False) -> None:
    """These bytes are now valid only in this copy."""
    writer.valid.add(*written)
    for copy in writer.array.copies[:] if len(writer.array.copies) > 1 else ():
        if copy is not writer and copy.start < written[1] and written[0] < copy.end:
            copy.valid.remove(*written)
            if not (copy.valid or copy.users or (keeps_host_room and copy.store is state.host)):
                drop(state, copy)


def clear(array: Array) -> None:
    """It is all zeros. Its copies keep their room."""
    array.zeros, array.lost = Ranges(*array.whole), None
    for copy in array.copies:
        copy.valid = Ranges()


def adopt(state: State, array: Array, other: Array) -> None:
    """Take the contents of an array of the same size, by taking its copies."""
    drop_all(state, array)
    array.copies, array.zeros, other.copies = other.copies, other.zeros, []
    for copy in array.copies:
        copy.array = array


def drop(state: State, copy: Copy) -> None:
    copy.array.copies.remove(copy)
    del copy.store.copies[copy]
    copy.is_dropped = True
    if not copy.users:
        _free(state, copy)


def drop_all(state: State, array: Array) -> None:
    for copy in array.copies[:]:
        drop(state, copy)


def stop_using(state: State, copy: Copy) -> None:
    copy.users -= 1
    if copy.is_dropped and not copy.users:
        _free(state, copy)


def let_go(state: State, array: Array) -> None:
    array.holders -= 1
    if not array.holders:
        drop_all(state, array)


def _free(state: State, copy: Copy) -> None:
    store, slab = copy.store, copy.slab
    store.charge(copy.array.client.user, -copy.charge)
    slab.gaps.give_back(copy.home.offset, copy.charge)
    if copy.charge > _SMALL_BYTES:
        state.actions.append(CloseSlab(slab.id))
    elif slab.gaps.is_unused:
        close_empty_slabs(state, store, copy.array.client)


def close_empty_slabs(state: State, store: Store, client: Client) -> None:
    """One stays while the client does, or each temporary array would cost a slab."""
    slabs = store.shared_slabs.get(client, [])
    for slab in [slab for slab in slabs if slab.gaps.is_unused][client.present :]:
        slabs.remove(slab)
        state.actions.append(CloseSlab(slab.id))
    if not slabs:
        store.shared_slabs.pop(client, None)
