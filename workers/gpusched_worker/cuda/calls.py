"""Turns the driver's result codes into errors."""

from typing import Any

from cuda.bindings import driver

from gpusched.errors import LaunchError, OutOfMemory
from gpusched_worker.device import Ruined

_OUT_OF_MEMORY = 2
# By cuda.h, the process cannot use the card again after these.
_RUINOUS = {214, 226, 700, 702, 710, *range(714, 720), 721, 810, 911, 999}
_ADVICE = {
    700: "Check its indices against the arrays' sizes. Deep recursion needs options(stack=).",
    714: "Deep recursion needs options(stack=).",
    716: "A pointer cast to a wider type must be a multiple of that type's size.",
    719: "It trapped, or went past the end of shared memory.",
}


def describe(result: Any) -> str:
    _, text = driver.cuGetErrorString(result)
    return f"{(text or b'unknown error').decode()} ({result.name})."


def error_for(result: Any) -> Exception:
    if int(result) in _RUINOUS:
        return Ruined(f"{describe(result)} {_ADVICE.get(int(result), '')}".strip())
    if result == _OUT_OF_MEMORY:
        return OutOfMemory("The card has too little free memory. Another program may be using it.")
    return LaunchError(f"CUDA refused the job: {describe(result)}")


def checked(returned: tuple[Any, ...]) -> Any:
    """A call's last value."""
    if returned[0]:
        raise error_for(returned[0])
    return returned[-1]
