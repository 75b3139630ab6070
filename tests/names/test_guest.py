"""Names over real RDMA, and under systemd."""

import json
import os
import re
import shutil
import signal
import subprocess
import threading
from pathlib import Path

import pytest
import rdmareg

from tests.names.helpers import assert_equal, keys, link, put, stand_in, state_dict
from tests.support import OUT, ROOT, Process, Status, pattern, wait_until

DATA = pattern(300_000)
WRITE = """
    client = rdmareg.connect()
    made = client.create(name, len(data), "r", gpu=gpu)
    made.memory[:] = data; made.commit()
    made.address, made.rkey, made.path"""


@pytest.mark.guest
@pytest.mark.parametrize("vendor", [None, "cuda", pytest.param("hip", marks=pytest.mark.slow)])
def test_a_verbs_peer_reads_through_the_writers_death(daemon, client, spawn, peer, vendor):
    writer = spawn(daemon, vendor and stand_in(vendor))
    *remote, path = writer.run(WRITE, name="weights", data=DATA, gpu=vendor and 0)
    assert path == ("dmabuf" if vendor else "memfd")
    peer.pair_with(writer)
    writer.run("client.keep_endpoint('weights', endpoint)")

    reads, stop = [], threading.Event()

    def keep_reading():
        while not stop.is_set():
            reads.append(peer.read(*remote, len(DATA)) == (Status.SUCCESS, DATA))

    reader = threading.Thread(target=keep_reading)
    reader.start()
    try:
        wait_until(lambda: reads)
        writer.kill()
        daemon.wait_for(clients=1, leases=1)
        enough = len(reads) + 3
        wait_until(lambda: len(reads) >= enough)
    finally:
        stop.set()
        reader.join()
    assert all(reads)

    client.remove("weights")
    with peer.pair(client.endpoint()):
        assert peer.read(*remote, 8)[0] == Status.REMOTE_ACCESS_ERROR


@pytest.mark.guest
def test_a_direct_client_shares_the_memory_and_not_the_keys(start_daemon, peer):
    daemon = start_daemon("[defaults]\ndirect = true")
    with rdmareg.connect(daemon.client_dir, direct=True) as direct, \
            rdmareg.connect(daemon.client_dir) as brokered:
        made = put(direct, "weights", DATA)
        found = brokered.open("weights")
        with peer.pair(brokered.endpoint()):
            assert peer.read(*keys(found), len(DATA)) == (Status.SUCCESS, DATA)
            assert peer.read(*keys(made), 8)[0] == Status.REMOTE_ACCESS_ERROR


@pytest.fixture
def two_hosts(rxe1, start_daemon):
    """The source's daemon and client, and the puller's client and endpoint, on a NIC each."""
    near, far = start_daemon(devices=["rxe0"]), start_daemon(devices=[rxe1])
    with rdmareg.connect(near.client_dir) as puller, rdmareg.connect(far.client_dir) as source:
        endpoint, served = link(puller, source)
        source.publish("model", state_dict())
        source.keep_endpoint("model", served)
        yield far, source, puller, endpoint
    if far.process.poll() is None:
        far.stop()  # Before its NIC goes.


@pytest.mark.guest
def test_a_second_daemon_pulls_an_equal_state_dict_with_no_worker_alive(two_hosts):
    far, source, puller, endpoint = two_hosts
    manifest = bytes(source.manifest("model"))
    source.close()
    far.wait_for(clients=0)
    puller.pull(manifest, endpoint, chunk_bytes=30_000)
    assert_equal(puller.attach("model"), state_dict())


@pytest.mark.guest
@pytest.mark.parametrize("moment", ["midway", pytest.param("last", marks=pytest.mark.slow)])
def test_a_pull_whose_source_dies_commits_nothing(two_hosts, moment):
    far, source, puller, endpoint = two_hosts
    manifest = source.manifest("model")

    def kill(done, total):
        if done == (30_000 if moment == "midway" else total):
            far.kill()

    with pytest.raises(rdmareg.Error, match="committed nothing") as failure:
        puller.pull(manifest, endpoint, chunk_bytes=30_000, progress=kill, timeout=8)
    # Whichever gives up first: the NIC, or the pull.
    assert far.process.poll() is not None and failure.value.reason in ("peer", "timeout")
    assert puller.names() == []
    put(puller, "model", b"the name is free")


class Service:
    """The shipped unit under another name, so that it does not meet an installed package."""

    NAME = "names-test"
    FOLDER = Path("/run") / NAME
    PROGRAM = Path("/usr/local/bin") / NAME

    def __init__(self):
        shutil.copy(OUT / "bin/rdmaregd", self.PROGRAM)
        unit = (ROOT / "deploy/systemd/rdmaregd.service").read_text()
        unit = re.sub(r"(?m)^(Requires|After|Sockets|Also|ExecReload)=.*", "", unit)
        for key, value in [("ExecStart", f"{self.PROGRAM} --runtime-dir {self.FOLDER}"),
                           ("User", "nobody"), ("RuntimeDirectory", self.NAME)]:
            unit = re.sub(f"(?m)^{key}=.*", f"{key}={value}", unit)
        Path(f"/run/systemd/system/{self.NAME}.service").write_text(unit)
        subprocess.check_call(["systemctl", "daemon-reload"])
        self.systemctl("start")

    def systemctl(self, *words):
        return subprocess.check_output(["systemctl", *words, self.NAME], text=True).strip()

    def show(self, name):
        return self.systemctl("show", "--value", "--property", name)

    def crash(self):
        pid = self.show("MainPID")
        os.kill(int(pid), signal.SIGKILL)
        wait_until(lambda: self.show("MainPID") not in (pid, "0")
                   and self.show("ActiveState") == "active")

    def names(self):
        command = [OUT / "bin/rdmaregctl", "--runtime-dir", self.FOLDER, "names", "--json"]
        return [info["name"] for info in json.loads(subprocess.check_output(command))["names"]]

    def workload(self, env=None):
        return Process(env={"RDMAREG_DIR": self.FOLDER / "client", **(env or {})})


@pytest.fixture
def service():
    service = Service()
    yield service
    subprocess.call(["journalctl", "--no-pager", "--lines=40", "--unit", service.NAME])
    service.systemctl("stop")


@pytest.mark.systemd
@pytest.mark.slow
def test_under_systemd_names_survive_sigkill_and_a_restart(service, peer):
    vendors = {"host": None, "cuda": "cuda", "hip": "hip"}
    for name, vendor in vendors.items():
        with service.workload(vendor and stand_in(vendor)) as writer:
            writer.run(WRITE, name=name, data=DATA, gpu=vendor and 0)

    service.crash()
    service.systemctl("restart")
    assert service.names() == sorted(vendors)
    for name, vendor in vendors.items():
        with service.workload(vendor and stand_in(vendor)) as successor:
            remote, seen = successor.run("""
                client = rdmareg.connect()
                found = client.open(name)
                if found.gpu:
                    rdmareg.gpu.copy(seen := bytearray(found.length), found.memory)
                else:
                    seen = bytes(found.memory)
                (found.address, found.rkey), seen""", name=name)
            peer.pair_with(successor)
            assert seen == DATA and peer.read(*remote, len(DATA)) == (Status.SUCCESS, DATA)
            successor.run("client.remove(name)")
    wait_until(lambda: service.show("NFileDescriptorStore") == "0")
