"""Which unfinished jobs can be sent to a daemon that has restarted."""

from concurrent.futures import CancelledError

from gpusched.errors import DataLost, Unavailable
from gpusched.protocol.jobs import READ, WRITE
from gpusched_client.staged import Staged

_MAX_DAEMONS = 4


def refusals(unfinished: dict[int, Staged]) -> dict[int, Exception]:
    """Any of them may have run, in part or whole."""
    accesses: dict[int, int] = {}  # of the client.empty arrays
    for staged in unfinished.values():
        for array, _, _, access in staged.extras.stretches if staged.extras else ():
            accesses[array] = accesses.get(array, 0) | access
    refused: dict[int, Exception] = {}
    for number, staged in unfinished.items():
        stretches = staged.extras.stretches if staged.extras else ()
        staged.daemons += 1
        if staged.resident:
            refused[number] = DataLost(
                "The daemon, or its gateway, restarted, and this job's resident arrays were lost "
                "with it. Fill them again with .set()."
            )
        elif any(accesses[stretch[0]] == READ | WRITE for stretch in stretches):
            refused[number] = DataLost(
                "The daemon restarted while jobs were updating this one's client.empty array, so "
                "that may be half written. Fill it again."
            )
        elif staged.is_cancelled:
            refused[number] = CancelledError()
        elif staged.daemons > _MAX_DAEMONS:
            refused[number] = Unavailable(
                f"The daemon has stopped {_MAX_DAEMONS} times during this job."
            )
    return refused
