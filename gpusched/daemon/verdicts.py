"""Cards that have given a wrong bit. A file for each keeps it out of use across restarts."""

import contextlib
from pathlib import Path

from gpusched.daemon.loop import log


class Verdicts:
    def __init__(self, state_folder: Path, keeps_state: bool) -> None:
        """Even a daemon that keeps nothing else keeps these, unless they are of a CPU device."""
        self._folder, self._keeps_state = state_folder / "quarantined", keeps_state
        self._reasons: dict[str, str] = {}
        with contextlib.suppress(OSError):
            for file in self._folder.iterdir():
                if self._is_kept(file.name):
                    self._reasons[file.name] = file.read_text("utf-8", "replace")

    def against(self, card: str) -> str | None:
        return self._reasons.get(card)

    def pass_on(self, card: str, reason: str) -> None:
        self._reasons[card] = reason
        try:
            if self._is_kept(card):
                self._folder.mkdir(0o700, parents=True, exist_ok=True)
                (self._folder / card).write_text(reason, "utf-8")
        except OSError as error:
            log.error("The quarantine of %s will end with this daemon: %s", card, error)

    def lift(self, card: str) -> None:
        try:
            if self._reasons.pop(card, None) is not None and self._is_kept(card):
                (self._folder / card).unlink(missing_ok=True)
        except OSError as error:
            log.error("The quarantine of %s will return with the next daemon: %s", card, error)

    def _is_kept(self, card: str) -> bool:
        return self._keeps_state or card.startswith("GPU-")
