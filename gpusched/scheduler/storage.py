"""The memory behind copies of resident arrays: slabs, and each store's ledger."""

from gpusched.gaps import Gaps
from gpusched.protocol.jobs import Home, aligned
from gpusched.scheduler.events import CloseSlab, OpenSlab
from gpusched.scheduler.state import Array, Client, Copy, Slab, State, Store

_GRANULE = 2 << 20  # of a card's virtual memory
_SHARED_SLAB_BYTES = 16 << 20
_SMALL_BYTES = 4 << 20


def new_array(client: Client, number: int, size: int) -> Array:
    charge = aligned(size) if size <= _SMALL_BYTES else -(-size // _GRANULE) * _GRANULE
    return Array(number, client, size, charge)


def allocate(state: State, array: Array, store: Store) -> Copy:
    slab, offset = _find_gap(array, store) or (_new_slab(state, array, store), 0)
    home = Home(slab.id, slab.size, store is state.host, offset, array.size)
    copy = array.copies[store] = Copy(array, store, slab, home)
    store.copies[copy] = None
    store.used += array.charge
    return copy


def _find_gap(array: Array, store: Store) -> tuple[Slab, int] | None:
    if array.charge <= _SMALL_BYTES:
        for slab in store.shared_slabs.get(array.client, ()):
            if (offset := slab.gaps.take(array.charge)) is not None:
                return slab, offset
    return None


def _new_slab(state: State, array: Array, store: Store) -> Slab:
    is_shared = array.charge <= _SMALL_BYTES
    size = _SHARED_SLAB_BYTES if is_shared else array.charge
    slab = Slab(next(state.ids), size, Gaps(size))
    slab.gaps.take(array.charge)
    if is_shared:
        store.shared_slabs.setdefault(array.client, []).append(slab)
    state.actions.append(OpenSlab(slab.id, array.client.user))
    return slab


def is_current(copy: Copy) -> bool:
    return copy.array.copies.get(copy.store) is copy


def has_twin(copy: Copy) -> bool:
    """Whether another copy has arrived, so that dropping this one loses nothing."""
    return any(other is not copy and not other.arriving for other in copy.array.copies.values())


def drop(state: State, copy: Copy) -> None:
    del copy.array.copies[copy.store], copy.store.copies[copy]
    if not copy.users:
        _free(state, copy)


def stop_using(state: State, copy: Copy) -> None:
    copy.users -= 1
    if not copy.users and not is_current(copy):
        _free(state, copy)


def let_go(state: State, array: Array) -> None:
    array.holders -= 1
    if not array.holders:
        for copy in list(array.copies.values()):
            drop(state, copy)


def _free(state: State, copy: Copy) -> None:
    store, slab, array = copy.store, copy.slab, copy.array
    store.used -= array.charge
    slab.gaps.give_back(copy.home.offset, array.charge)
    if array.charge > _SMALL_BYTES:
        state.actions.append(CloseSlab(slab.id))
    elif slab.gaps.is_unused:
        close_empty_slabs(state, store, array.client)


def close_empty_slabs(state: State, store: Store, client: Client) -> None:
    """One stays while the client does, or each temporary array would cost a slab."""
    slabs = store.shared_slabs.get(client, [])
    for slab in [slab for slab in slabs if slab.gaps.is_unused][client.present :]:
        slabs.remove(slab)
        state.actions.append(CloseSlab(slab.id))
    if not slabs:
        store.shared_slabs.pop(client, None)
