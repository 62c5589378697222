"""Cards that have given a wrong bit. A file for each keeps it out of use across restarts."""

import contextlib
from pathlib import Path

from gpusched.daemon.loop import log


class Verdicts:
    def __init__(self, state_folder: Path | None) -> None:
        self._folder, self._reasons = (
            state_folder and state_folder / "quarantined",
            dict[str, str](),
        )
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            for file in self._folder.iterdir() if self._folder else ():
                self._reasons[file.name] = file.read_text("utf-8", "replace")

    def against(self, card: str) -> str | None:
        return self._reasons.get(card)

    def pass_on(self, card: str, reason: str) -> None:
        self._reasons[card] = reason
        try:
            if self._folder:
                self._folder.mkdir(0o700, parents=True, exist_ok=True)
                (self._folder / card).write_text(reason, "utf-8")
        except OSError as error:
            log.error("The quarantine of %s will end with this daemon: %s", card, error)

    def lift(self, card: str) -> None:
        self._reasons.pop(card, None)
        try:
            if self._folder:
                (self._folder / card).unlink(missing_ok=True)
        except OSError as error:
            log.error("The quarantine of %s will return with the next daemon: %s", card, error)
