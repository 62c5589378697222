"""Gathers a source and its local headers, since the compiler may open none of the user's files."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from gpusched.errors import CompileError
from gpusched.protocol.kernels import MAX_SOURCE_BYTES, Source, check_size, too_large

PathLike = str | os.PathLike[str]
_TEXT_NAME = "source.cu"
_BINARY_SUFFIXES = (".ptx", ".cubin", ".fatbin")
_SUFFIXES = (".cu", ".cuh", ".h", ".hpp", ".cpp", ".cc", ".cxx", ".c", *_BINARY_SUFFIXES)
_INCLUDE = re.compile(
    r"""((?:^|\*/)[ \t]*\#[ \t]*include[ \t]*|__has_include[ \t(]+)(?:"([^"\n]+)"|<([^>\n]+)>)""",
    re.MULTILINE,
)
_NO_TEXT = re.compile("[\0\ud800-\udfff]")
_PTX = re.compile(r"^[ \t]*\.version[ \t]+\d", re.MULTILINE)


def read_source(
    source: PathLike | bytes,
    name: str | None,
    options: str | Iterable[str],
    include_dirs: PathLike | Iterable[PathLike],
    signature: str | None,
) -> Source:
    flags = options.split() if isinstance(options, str) else [str(option) for option in options]
    while "-I" in flags[:-1]:
        at = flags.index("-I")
        flags[at : at + 2] = [f"-I{flags[at + 1]}"]
    folders = [include_dirs] if isinstance(include_dirs, str | os.PathLike) else [*include_dirs]
    folders += [flag[2:] for flag in flags if flag.startswith("-I")]
    kept_flags = tuple(flag for flag in flags if not flag.startswith("-I"))
    if not isinstance(name, str | None) or not isinstance(signature, str | None):
        raise CompileError("A kernel's name and its signature are strings.")
    path, content = _content(source)
    if isinstance(content, bytes):
        read = Source(path, {}, name, kept_flags, content, signature)
    elif signature is not None:
        raise CompileError("signature= is for binaries. The compiler reads a source's own.")
    else:
        read = Source(path, _with_headers(path, content, folders), name, kept_flags)
    check_size(read)
    return read


def _content(source: PathLike | bytes) -> tuple[str, str | bytes]:
    if isinstance(source, bytes):
        return "the binary", source or b"\0"
    if isinstance(source, str) and not _is_path(source.strip()):
        if _PTX.search(source) and "__global__" not in source:
            return "the PTX", source.encode()
        return _TEXT_NAME, _clean(_TEXT_NAME, source)
    if not isinstance(source, str | os.PathLike):
        raise CompileError(f"A source is CUDA C++ text or a path, not {type(source).__name__}.")
    path = Path(os.path.expanduser(source.strip() if isinstance(source, str) else source))
    path = path.absolute()
    is_binary = path.suffix.lower() in _BINARY_SUFFIXES
    return str(path), _read(path) or b"\0" if is_binary else _read_text(path)


def _is_path(text: str) -> bool:
    is_code = "\n" in text or "__global__" in text
    return not is_code and bool(
        text.lower().endswith(_SUFFIXES) or re.fullmatch(r"[\w./~-]+", text)
    )


def _read(path: Path) -> bytes:
    if _NO_TEXT.search(str(path)):
        raise CompileError(f"The path {str(path)!a} is not UTF-8 text. Rename it.")
    try:
        with path.open("rb") as file:
            return file.read(MAX_SOURCE_BYTES + 1)
    except OSError as error:
        raise CompileError(f"{path} cannot be read: {error.strerror}.") from None


def _read_text(path: Path) -> str:
    return _clean(str(path), _read(path).decode(errors="surrogateescape"))


def _clean(path: str, text: str) -> str:
    if len(text) > MAX_SOURCE_BYTES:
        raise too_large(path)
    # Guessing is no remedy: a Shift-JIS comment can end in a backslash that hides the next line.
    if foreign := _NO_TEXT.search(text):
        line = text.count("\n", 0, foreign.start()) + 1
        raise CompileError(
            f"{path}({line}): this is not UTF-8 text. If its encoding is UTF-16, Shift-JIS or "
            "Latin-1, save it as UTF-8."
        )
    return re.sub("\r\n?", "\n", text.removeprefix("\ufeff"))


def _with_headers(main: str, text: str, include_dirs: list[PathLike]) -> dict[str, str]:
    """Each `#include` that finds a file is rewritten to that file's full path."""
    folders = [Path(os.path.expanduser(folder)) for folder in include_dirs]
    for folder in folders:
        if not folder.is_dir():
            raise CompileError(f"The include folder {folder} does not exist.")
    # The daemon has NVIDIA's headers in the version that fits its compiler.
    folders = [folder for folder in folders if not (folder / "cuda_runtime.h").exists()]
    files, unscanned, size = {main: text}, [(main, Path(main).parent)], len(text)

    def locate(directive: re.Match[str]) -> str:
        nonlocal size
        beside = [own_folder] if directive[2] else []
        for folder in beside + folders:
            if os.path.isfile(header := folder / (directive[2] or directive[3])):
                if (path := os.path.realpath(header)) not in files:
                    files[path] = _read_text(Path(path))
                    unscanned.append((path, header.parent))  # which for a link is not its target's
                    if (size := size + len(files[path])) > MAX_SOURCE_BYTES:
                        raise too_large(main)
                return f'{directive[1]}"{path}"'
        return directive[0]

    while unscanned:
        current, own_folder = unscanned.pop()
        files[current] = _INCLUDE.sub(locate, files[current])
    return files
