"""Writes the daemon's spans in the Trace Event format: a process a device, a thread a stream."""

import json
from collections.abc import Iterator
from itertools import chain, repeat
from numbers import Real
from pathlib import Path
from time import monotonic, sleep
from typing import Any

from gpusched.errors import ArgumentError, Error
from gpusched.protocol import messages
from gpusched.protocol.reports import MAX_SPANS, STAGES, Span
from gpusched_client.session import Session

DEFAULT_PATH = "gpusched-trace.json"
_POLL_SECONDS, _PAST_ALL = 0.1, 1 << 48
_SLACK_NANOSECONDS = 250  # Perfetto drops a slice that rounding lets overlap its neighbour


def spans_after(session: Session, number: int | None) -> messages.SpansAre:
    """None asks for the latest."""
    return session.ask(lambda request: messages.AskSpans(request, number), messages.SpansAre)


def _spans(session: Session, seconds: float | None) -> Iterator[Span]:
    latest, deadline = spans_after(session, _PAST_ALL).latest, monotonic() + (seconds or 0)
    after = 0 if seconds is None else latest
    while True:
        if (answer := spans_after(session, after)).latest < after:  # the daemon has restarted
            answer = spans_after(session, after := 0)
        yield from answer.spans
        after = answer.spans[-1].number if answer.spans else after
        if is_open := monotonic() < deadline:
            latest = answer.latest
        if len(answer.spans) < MAX_SPANS or after >= latest:
            if not is_open:
                return
            sleep(_POLL_SECONDS)


def _title(kind: str, device: int, track: int, name: str) -> dict[str, Any]:
    return {"ph": "M", "name": kind, "pid": device + 1, "tid": track, "args": {"name": name}}


def _events(session: Session, seconds: float | None) -> Iterator[dict[str, Any]]:
    tracks: dict[tuple[int, str, int], int] = {}
    for span in _spans(session, seconds):
        if (key := (span.device, span.user, span.stream)) not in tracks:
            name = session.devices[span.device].name if span.device < len(session.devices) else ""
            yield _title("process_name", span.device, 0, f"Device {span.device} {name}")
            tracks[key] = 100_000 + len(tracks)  # apart from the processes' numbers
            yield _title(
                "thread_name", span.device, tracks[key], f"{span.user}, stream {span.stream}"
            )
        details = {"kernel": span.kernel, "name": span.name, "jobs": span.jobs}
        for stage, times in zip(STAGES, span.stages, strict=True):
            if times:
                start, end = round(times[0] * 1e9), round(sum(times) * 1e9)
                yield {
                    "ph": "X",
                    "cat": stage,
                    "name": span.kernel if stage == "kernel" else stage,
                    "pid": span.device + 1,
                    "tid": tracks[key],
                    "ts": start / 1000,
                    "dur": max(end - start - _SLACK_NANOSECONDS, 1) / 1000,
                    "args": details,
                }


def write(session: Session, path: Path, seconds: float | None) -> Path:
    """Ctrl-C ends it early, and leaves a whole file."""
    if seconds is not None and not (isinstance(seconds, Real) and seconds >= 0):
        raise ArgumentError(f"seconds={seconds!r:.40} must be a number, 0 or above.")
    session.check_open()
    try:
        with path.open("w") as file:
            file.write('{"displayTimeUnit": "ns", "traceEvents": [')
            try:
                for comma, event in zip(
                    chain([""], repeat(",")), _events(session, seconds), strict=False
                ):
                    file.write(f"{comma}\n{json.dumps(event)}")
            finally:
                file.write("\n]}\n")
    except OSError as error:
        raise Error(f"{path} cannot be written: {error.strerror}.") from None
    return path
