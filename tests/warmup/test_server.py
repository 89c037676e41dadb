import gc
import socket

import pytest

from strata_vllm.device.cpu import START_METHOD
from strata_vllm.launch import forking
from strata_vllm.launch.announcement import url_of


@pytest.mark.parametrize(
    ("given", "first_cards", "expected"),
    [(None, [(8, 6), (8, 6)], "fork"), (None, [(7, 5), (8, 6)], "spawn"), ("spawn", [], "spawn")],
)
def test_the_engine_is_forked_unless_the_user_or_the_cards_forbid(given, first_cards, expected, monkeypatch):
    environment = {START_METHOD: given} if given else {}
    monkeypatch.setattr(forking.os, "environ", environment)
    monkeypatch.setattr(forking, "is_asked_on_command_line", lambda: True)
    monkeypatch.setattr(forking, "_first_capability", iter(first_cards).__next__)
    for patch in ("forked_engine", "server_started"):
        monkeypatch.setattr(f"strata_patches.{patch}.apply", lambda *_: None)

    forking.prefer_fork()
    forking.prepare()

    gc.unfreeze()
    assert environment[START_METHOD] == expected and gc.isenabled()


def test_the_address_is_the_one_that_was_bound(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        assert url_of(listener, is_ssl=True) == f"https://127.0.0.1:{listener.getsockname()[1]}"
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(tmp_path / "s"))
        assert url_of(listener, is_ssl=False) == f"unix:{tmp_path / 's'}"
