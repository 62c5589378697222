"""Serves the page on loopback. Its token starts every path, since cookies reach other ports too."""

import secrets
import threading
from http import HTTPStatus
from pathlib import Path
from typing import Any

import msgspec

from gpusched.errors import Error
from gpusched.web import Page, WebServer
from gpusched_cli import tables
from gpusched_client import Client, connect
from gpusched_client.tracing import spans_after

_SHOWN_JOBS = 6
_FILES = {
    "": ("index.html", "text/html"),
    "style.css": ("style.css", "text/css"),
    "page.js": ("page.js", "text/javascript"),
    "timeline.js": ("timeline.js", "text/javascript"),
}


def _snapshot(client: Client) -> dict[str, Any]:
    activity = client.activity()
    devices = [
        {
            "load": load,
            "held": tables.share(load.used, load.status.memory),
            "sensors": sensors,
            "readings": sensors and tables.readings(sensors),
        }
        for load, sensors in zip(activity.status.devices, activity.sensors, strict=True)
    ]
    listed = {
        "users": tables.users(activity.status),
        "jobs": tables.jobs(activity.jobs[:_SHOWN_JOBS]),
        "faults": tables.faults(activity.faults),
    }
    spans = spans_after(client.session, None).spans
    return {"now": activity.now, "devices": devices, "tables": listed, "spans": spans}


class Dashboard(WebServer):
    def __init__(self, client: Client, port: int) -> None:
        self._client, self._token = client, secrets.token_urlsafe(24)
        super().__init__(f"127.0.0.1:{port}", self._page)
        self._connecting = threading.Lock()
        self.url = f"http://127.0.0.1:{self.server_port}/{self._token}/"

    def server_close(self) -> None:
        super().server_close()
        self._client.close()

    def _connected(self) -> Client:
        """A client gives up on a daemon that stays away, and the page does not."""
        with self._connecting:
            if self._client.session.ended:
                self._client = connect(self._client.address)
            return self._client

    def _page(self, path: str) -> Page:
        token, slash, name = path.removeprefix("/").partition("/")
        if not (slash and secrets.compare_digest(token.encode(), self._token.encode())):
            return Page(HTTPStatus.FORBIDDEN, b"Open the whole address that was printed.")
        if name in _FILES:
            file, kind = _FILES[name]
            return Page(HTTPStatus.OK, Path(__file__).with_name(file).read_bytes(), kind)
        if name != "data":
            return Page(HTTPStatus.NOT_FOUND, b"There is no such page.")
        try:
            data = msgspec.json.encode(_snapshot(self._connected()))
        except Error as error:
            return Page(HTTPStatus.SERVICE_UNAVAILABLE, str(error).encode())
        return Page(HTTPStatus.OK, data, "application/json")
