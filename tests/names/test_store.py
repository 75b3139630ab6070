"""Restarts, under a service manager of our own that can damage what it stores."""

import os
import signal
import socket
import sys
import threading

import pytest

from tests.names.helpers import (assert_equal, fetch, keys, listed, put, refused, remove_all,
                                 stand_in, state_dict)
from tests.support import Daemon, memfd, pattern, public_folder, wait_until

DATA = pattern(10_000)

# Numbers the descriptors from 3, as sd_listen_fds expects, and becomes the daemon.
LAUNCHER = """
import fcntl, os, sys
given = [int(fd) for fd in sys.argv[1].split()]
moved = [fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, 500) for fd in given]
for fd in given:
    os.close(fd)
for number, fd in enumerate(moved, 3):
    os.dup2(fd, number)
os.environ.update(LISTEN_PID=str(os.getpid()), LISTEN_FDS=str(len(moved)))
os.execv(sys.argv[2], sys.argv[2:])
"""


class Managed(Daemon):
    """A daemon with a descriptor store: `store`, by label."""

    def __init__(self, **options):
        self.store = {}
        self.obey_removals = True
        self._notices = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._notices.bind(path := str(public_folder() / "notify"))
        self._settled = threading.Semaphore(0)
        threading.Thread(target=self._listen, daemon=True).start()
        super().__init__(config="", env={"NOTIFY_SOCKET": path}, **options)

    def start(self):
        self.settle()
        plain = self._command
        fds = list(self.store.values())
        self._command = [sys.executable, "-c", LAUNCHER, " ".join(map(str, fds)), *plain]
        self._popen["pass_fds"] = fds
        self._popen["env"]["LISTEN_FDNAMES"] = ":".join(self.store)
        super().start()
        self._command = plain
        self._starting_totals = dict.fromkeys(self._starting_totals, 0)

    def settle(self):
        """Returns the store, once all that was sent so far is in it."""
        self._notices.sendto(b"SETTLE=1", self._notices.getsockname())
        self._settled.acquire()
        return self.store

    def _listen(self):
        while True:
            text, fds, _, _ = socket.recv_fds(self._notices, 4096, 1)
            fields = dict(line.split("=") for line in text.decode().splitlines())
            if "FDSTORE" in fields:
                self.store[fields["FDNAME"]] = fds[0]
            elif "FDSTOREREMOVE" in fields:
                if self.obey_removals and fields["FDNAME"] in self.store:
                    os.close(self.store.pop(fields["FDNAME"]))
            elif "SETTLE" in fields:
                self._settled.release()


@pytest.fixture
def daemon():
    with Managed() as daemon:
        yield daemon
        print(daemon.log())
        remove_all(daemon)
        assert daemon.settle() == {}


def versions(daemon):
    return {int(label.partition(".")[0], 16) for label in daemon.settle()}


@pytest.mark.parametrize("signum", [signal.SIGKILL, signal.SIGTERM])
def test_names_survive_and_clients_are_told_of_the_new_keys(daemon, client, signum):
    made = put(client, "weights", DATA, metadata=b"step 7", ttl=77)
    client.publish("model", state_dict())
    draft = client.create("draft", 1)
    before = keys(made), made.epoch
    for _ in range(2):
        daemon.restart(signum)
    assert not made.valid
    assert "disconnected" in [event.kind for event in client.process_events()]
    assert {name: info["stored"] for name, info in listed(daemon).items()} == {
        "model": True, "weights": True}

    client.reconnect()
    found = client.open("weights")
    assert (found.memory, found.metadata, found.version) == (DATA, b"step 7", made.version)
    assert keys(found) == keys(made) != before[0] and made.epoch != before[1]
    assert (found.info.ttl, found.info.leases) == (77, 2)
    assert fetch(client, made.remote()) == DATA
    assert_equal(client.attach("model"), state_dict())
    draft.release()


@pytest.mark.parametrize("vendor", ["cuda", "hip"])
def test_gpu_names_survive(daemon, spawn, vendor):
    with spawn(daemon, stand_in(vendor)) as writer:
        writer.run("""
            made = rdmareg.connect().create("weights", len(data), gpu=1)
            made.memory[:] = data; made.commit()""", data=DATA)
    daemon.restart()
    with spawn(daemon, stand_in(vendor)) as reader:
        assert reader.run("""
            rdmareg.gpu.copy(seen := bytearray(10_000), rdmareg.connect().open("weights").memory)
            seen""") == DATA


def test_what_ends_leaves_the_store(daemon, client):
    held = [put(client, name, DATA) for name in ("removed", "replaced", "revoked")]
    put(client, "expired", DATA, ttl=0.01).release()
    client.remove("removed")
    daemon.ctl("revoke", "region", *held[2].regions.values())
    new = put(client, "replaced", b"new", replace=True)
    wait_until(lambda: versions(daemon) == {new.version})


def test_after_a_crash_in_a_replacement_the_newer_version_wins(daemon, client):
    daemon.obey_removals = False
    put(client, "weights", b"old")
    new = put(client, "weights", b"new", replace=True)
    assert len(versions(daemon)) == 2
    daemon.obey_removals = True
    daemon.restart()
    client.reconnect()
    assert (client.open("weights").memory, versions(daemon)) == (b"new", {new.version})


def test_entries_that_cannot_be_restored_are_reported_and_the_rest_are_kept(daemon, client):
    kinds = ["sound", "garbled", "newer", "no-index", "no-buffer", "short", "over-quota"]
    labels = {}
    for name in kinds:
        with put(client, name, DATA * (500 if name == "over-quota" else 1)) as made:
            labels[name] = f"{made.version:x}"
    daemon.kill()
    store = daemon.settle()
    os.pwrite(store[labels["garbled"] + ".i"], b"\xff" * 20, 0)
    os.pwrite(store[labels["newer"] + ".i"], b"\x08\x02", 0)  # Field 1, the format, is 2.
    os.close(store.pop(labels["no-index"] + ".i"))
    os.close(store.pop(labels["no-buffer"] + ".b0"))
    os.close(store[labels["short"] + ".b0"])
    store[labels["short"] + ".b0"] = memfd(10)
    daemon.config_path.write_text('[defaults]\nlimits.bytes = "1MiB"')
    daemon.start()

    client.reconnect()
    assert sorted(info.name for info in client.names()) == ["over-quota", "sound"]
    assert client.open("sound").memory == DATA and client.open("over-quota").memory == DATA * 500
    assert versions(daemon) == {int(labels[name], 16) for name in ("sound", "over-quota")}
    with refused("quota", "bytes"):
        client.allocate(1)
    for words in ["index is damaged", "has format 2", "has no index", "name no-buffer of",
                  "name short of"]:
        wait_until(lambda: words in daemon.log(), words)
    with refused("not_found", "could not restore it .*is not in the store"):
        client.open("no-buffer")


def test_names_wait_in_the_store_for_a_nic_that_is_late(tmp_path):
    import rdmareg

    with Managed(devices=[f"soft:faults={tmp_path}"]) as daemon:
        with rdmareg.connect(daemon.client_dir) as client:
            version = put(client, "weights", DATA).version
        daemon.stop()  # A name ends if a running daemon sees its last NIC go.
        (tmp_path / "removed").touch()
        daemon.start()
        daemon.restart()
        assert (listed(daemon), versions(daemon)) == ({}, {version})

        (tmp_path / "removed").unlink()
        with rdmareg.connect(daemon.client_dir) as client:
            wait_until(client.names, "the name to be restored")
            assert fetch(client, client.open("weights").remote()) == DATA
        remove_all(daemon)
        assert daemon.settle() == {}
        daemon.stop()


def test_revoking_a_tenant_ends_its_names_that_wait_for_a_nic(tmp_path):
    import rdmareg

    with Managed(devices=[f"soft:faults={tmp_path}"]) as daemon:
        with rdmareg.connect(daemon.client_dir) as client:
            put(client, "weights", DATA)
        daemon.stop()
        (tmp_path / "removed").touch()
        daemon.start()
        daemon.ctl("revoke", "tenant", f"uid:{os.geteuid()}")
        wait_until(lambda: daemon.settle() == {}, "the store to be empty")
        daemon.stop()
