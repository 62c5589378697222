"""The compiler options that users may give. None of them names a file."""

import re

from gpusched.errors import CompileError

_DEFINES = {"-D": "-D", "--define-macro": "-D", "-U": "-U", "--undefine-macro": "-U"}
_ALLOWED = re.compile(
    r"""-[DU]\w+(\([\w, .]*\))?(=.*)?
    |--?(std=c\+\+(11|14|17|20|23)|use_fast_math|(ftz|prec-div|prec-sqrt|fmad)=(true|false)
        |maxrregcount=\d+|restrict|extra-device-vectorization|lineinfo|generate-line-info
        |G|device-debug)""",
    re.VERBOSE,
)
# What nvcc needs and NVRTC does by itself.
_IMPLIED = re.compile(
    r"""-O[0-3]|--?(expt-relaxed-constexpr|(expt-)?extended-lambda|default-device|lcudadevrt
    |w|disable-warnings|device-int128|diag-suppress=[\d,]+|(rdc|relocatable-device-code)=true)""",
    re.VERBOSE,
)


def checked_options(options: tuple[str, ...]) -> tuple[str, ...]:
    accepted, remaining = [], iter(options)
    for option in remaining:
        flag, _, rest = option.partition("=" if option.startswith("--") else " ")
        if flag in _DEFINES:
            option = _DEFINES[flag] + (rest or next(remaining, ""))
        if _ALLOWED.fullmatch(option):
            accepted.append(option)
        elif not _IMPLIED.fullmatch(option):
            raise CompileError(
                f"The option {option!r} is not accepted. Use -D, -U, -std=, --use_fast_math, "
                "--ftz=, --prec-div=, --prec-sqrt=, --fmad=, --maxrregcount=, -lineinfo or -G. "
                "Header folders go in include_dirs, and the architecture is the card's."
            )
    return tuple(accepted)
