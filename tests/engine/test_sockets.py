"""The line protocol on Unix and TCP sockets, on loopback."""

import contextlib
import os
import signal
import socket
import stat
import time
from pathlib import Path

import pytest

from tests.driving import Client, engine, running_server

REQUEST = {"id": "a", "prompt": "hello", "max_tokens": 40, "ignore_eos": True}


@pytest.fixture(scope="module", params=["unix", "tcp"])
def address(request, bundle, tmp_path_factory):
    wanted = tmp_path_factory.mktemp("s") / "s" if request.param == "unix" else "127.0.0.1:0"
    with running_server(bundle.path, "--socket", wanted, "--policy", "fixed:2") as (
        server,
        address,
    ):
        yield address
        server.terminate()
        assert (server.wait(30), server.stderr.read()) == (0, "")


@pytest.fixture
def connect(address):
    with contextlib.ExitStack() as clients:
        yield lambda: clients.enter_context(contextlib.closing(Client(address)))


def test_clients_overlap_and_each_has_its_own_ids(connect):
    clients = [connect() for _ in range(6)]
    for client in clients:
        client.send(REQUEST)
    answers = [client.receive()["token_ids"] for client in clients]
    assert answers == [answers[0]] * 6 and len(answers[0]) == 40


def test_a_client_that_has_finished_sending_still_gets_its_answers(connect):
    client = connect()
    client.send(REQUEST, REQUEST | {"id": "b"})
    client.socket.shutdown(socket.SHUT_WR)
    lines = client.file.readlines()
    assert sorted(line[:9] for line in lines) == [b'{"id":"a"', b'{"id":"b"']


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_vanishes_has_its_requests_dropped(stream, connect):
    watcher, leaver = connect(), connect()
    before = watcher.ask({"op": "stats"})["stats"]
    # With the core held still, nothing is written to the leaver, and nothing finishes by itself.
    os.kill(before["core_pid"], signal.SIGSTOP)
    try:
        leaver.send(*(REQUEST | {"id": i, "max_tokens": 500, "stream": stream} for i in range(50)))
        leaver.ask({"op": "speculation", "enabled": True})
        leaver.close()
        time.sleep(1)
    finally:
        os.kill(before["core_pid"], signal.SIGCONT)
    assert len(watcher.ask(REQUEST)["token_ids"]) == 40
    after = watcher.ask({"op": "stats"})["stats"]
    assert after["pages"]["free"] + after["pages"]["cached"] == after["pages"]["total"]
    assert after["tokens"] - before["tokens"] < 500


def test_an_address_in_use_is_refused_and_its_server_unharmed(address, connect, bundle):
    run = engine("serve", bundle.path, "--threads", 1, "--socket", address, status=1)
    assert address in run.stderr
    assert connect().ask(REQUEST)["done"]


def test_a_unix_socket_is_private_replaces_a_stale_one_and_is_removed(bundle, tmp_path):
    path = tmp_path / "s"
    with socket.socket(socket.AF_UNIX) as stale:
        stale.bind(str(path))
    with running_server(bundle.path, "--socket", path) as (server, address):
        assert stat.S_IMODE(path.stat().st_mode) == 0o600
        with contextlib.closing(Client(address)) as client:
            core = client.ask({"op": "stats"})["stats"]["core_pid"]
            os.kill(core, signal.SIGSTOP)
            client.send(REQUEST)
            client.ask({"op": "speculation", "enabled": True})
            server.send_signal(signal.SIGINT)
            assert client.receive()["error"]["code"] == "shutdown"
        assert (server.wait(30), server.stderr.read()) == (0, "")
    assert not path.exists() and not Path(f"/proc/{core}").exists()


def test_a_file_at_the_sockets_path_is_kept(bundle, tmp_path):
    (tmp_path / "notes").write_text("mine")
    engine("serve", bundle.path, "--threads", 1, "--socket", tmp_path / "notes", status=1)
    assert (tmp_path / "notes").read_text() == "mine"
