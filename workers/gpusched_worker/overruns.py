"""Names the array whose guard a kernel has written into."""

from gpusched.errors import KernelFault
from gpusched.protocol.kernels import KernelInfo
from gpusched.protocol.messages import Problem


def number_for(at: int) -> int:
    """For a pointer's offset in the parameter block. No number is 0."""
    return at // 8 + 1


def describe(writers: list[tuple[KernelInfo, int]]) -> Problem:
    """Each is a kernel that may have done it, and the number of its pointer to the array."""
    deeds = (
        f"{info.name} wrote past the end of {name}"
        for info, number in dict.fromkeys(writers)
        for name, at, _ in info.leaves()
        if number_for(at) == number and not at % 8
    )
    advice = "Check its indices. A grid is rounded up to whole blocks, so most need `if (i < n)`."
    return Problem.of(KernelFault(f"{', or '.join(list(dict.fromkeys(deeds))[:4])}. {advice}"))
