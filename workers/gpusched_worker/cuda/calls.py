"""Turns the driver's result codes into errors."""

from typing import Any

from cuda.bindings import driver

from gpusched.errors import Crowded, LaunchError
from gpusched.protocol.messages import Cause
from gpusched_worker.device import Ruined

# Whose fault each result is, by cuda.h. Any other is the job's, and leaves its context usable.
_CROWDED = {2, 46, 808, 809}  # no memory, exclusive mode, or no room in MPS
_RUINOUS = {
    **dict.fromkeys((700, 702, 710, *range(714, 720), 721), Cause.KERNEL),
    **dict.fromkeys((4, 201, 709, 805, 806, 807, 810, 911), Cause.UNKNOWN),  # the context's
    **dict.fromkeys((3, 34, 100, 101, 102, 220, 802, 803, 804, 919, 999), Cause.CARD),
    **dict.fromkeys((214, 226), Cause.CARD_MEMORY),
}
_ADVICE = {
    700: "Check its indices against the arrays' sizes. Deep recursion needs options(stack=).",
    702: "A display's watchdog ended it. Use shorter kernels, or a card with no display.",
    714: "Deep recursion needs options(stack=).",
    716: "A pointer cast to a wider type must be a multiple of that type's size.",
    719: "It trapped, or went past the end of shared memory.",
}


def describe(result: Any) -> str:
    _, text = driver.cuGetErrorString(result)
    return f"{(text or b'unknown error').decode()} ({result.name})."


def error_for(result: Any) -> Exception:
    if cause := _RUINOUS.get(int(result)):
        return Ruined(cause, f"{describe(result)} {_ADVICE.get(int(result), '')}".strip())
    if int(result) in _CROWDED:
        return Crowded(f"Another program may be using the card: {describe(result)}")
    return LaunchError(f"CUDA refused the job: {describe(result)}")


def checked(returned: tuple[Any, ...]) -> Any:
    """A call's last value."""
    if returned[0]:
        raise error_for(returned[0])
    return returned[-1]
