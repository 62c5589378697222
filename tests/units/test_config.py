import re

import pytest

import gpusched as gs
from gpusched.config import Config, read_config
from support import ROOT


def test_the_shipped_file_shows_every_setting_and_changes_none(tmp_path):
    assert read_config(ROOT / "config.toml") == Config()
    enabled = re.sub(r"(?m)^#(?=\w)", "", (ROOT / "config.toml").read_text())
    assert tuple(re.findall(r"(?m)^(\w+) =", enabled)) == Config.__struct_fields__
    (path := tmp_path / "config.toml").write_bytes(
        enabled.replace("\n", "\r\n").encode("utf-8-sig")
    )
    assert read_config(path).devices == ["cuda:0", "cuda:1"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (b"device = ['cpu']", "no setting 'device'.*devices"),
        (b"devices = 'cpu'", "Expected `array.*devices"),
        (b"devices = ['gpu0']", "'gpu0' is no device"),
        (b"cache_mib = -1", "cache_mib"),
        (b"address = 'tcp://here:1'", "ipc:///path"),
        (b"address = 'ipc:///" + b"x" * 200 + b"'", "too long"),
        (b"\naddress = ipc", "line 2"),
        ("devices = []".encode("utf-16"), "not UTF-8"),
    ],
    ids=lambda value: str(value)[:25],
)
def test_a_bad_file_names_the_cause(tmp_path, text, cause):
    (path := tmp_path / "config.toml").write_bytes(text)
    with pytest.raises(gs.ConfigError, match=f"config.toml.*{cause}"):
        read_config(path)


def test_local_checks_its_settings():
    with pytest.raises(gs.ConfigError, match="no setting 'pinned'"):
        gs.local(pinned=1)
    with pytest.raises(gs.ConfigError, match="empty"):
        gs.local([])
