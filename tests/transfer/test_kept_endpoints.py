"""An endpoint that is kept for a name goes on serving its peer, whatever its client left behind."""

import pytest

from tests.support import pattern
from tests.transfer.support import (
    canaries, connect, fails, filled, pair, send_past_half_of_the_psns)

SIZE = 10_000


class Kept:
    """A worker that has published "w" and keeps an endpoint for it, and a puller on the far end."""

    def __init__(self, daemon, worker, puller, **settings):
        self.daemon, self.worker, self.puller = daemon, worker, puller
        self.served, self.endpoint = pair(
            self.worker, puller, ack_timeout_us=1_000_000, **settings)
        self.id, self.address = self.served.id, self.served.address
        self.publish(1)
        self.worker.keep_endpoint("w", self.served)
        self.pull()

    def publish(self, seed):
        made = self.worker.create("w", SIZE, "r", replace=True)
        made.memory[:] = self.data = pattern(SIZE, seed)
        made.commit()
        made.release()
        self.manifest = bytes(self.worker.manifest("w"))

    def leave(self):
        self.worker.close()
        self.daemon.wait_for(clients=1)

    def pull(self, manifest=None):
        with self.puller.pull(manifest or self.manifest, self.endpoint, "copy",
                              replace=True) as copy:
            assert copy.memory == self.data


@pytest.fixture
def keep(daemon, client):
    with connect(daemon) as worker:
        yield lambda **settings: Kept(daemon, worker, client, **settings)
    client.remove("w"), client.remove("copy")


@pytest.mark.parametrize("case", [
    pytest.param("after", marks=[pytest.mark.host, pytest.mark.guest]),
    pytest.param("before", marks=[pytest.mark.host, pytest.mark.guest]),
    "after a long connection",
])
def test_a_pull_with_an_outdated_manifest_does_not_break_it(keep, client, case):
    kept = keep(mtu=256)
    if case == "after a long connection":
        send_past_half_of_the_psns(client, kept.endpoint)
    outdated = kept.manifest
    kept.publish(2)
    for _ in range(2):
        if case != "before":
            kept.leave()
        with fails("stale", "refuses the keys"):
            kept.pull(outdated)
        kept.leave()
        kept.endpoint.connect(kept.address)
        kept.pull()


@pytest.mark.parametrize("left", [
    pytest.param("a receive", marks=[pytest.mark.host, pytest.mark.guest]),
    pytest.param("a send", marks=[pytest.mark.host, pytest.mark.guest]),
    "a receive on a long connection",
])
def test_operations_that_its_client_leaves_behind_do_not_break_it(keep, client, left):
    kept = keep(mtu=256, rnr_retries=7)
    inbox, target = canaries(kept.worker, 8), canaries(client, 8, "w")
    kept.served.write(filled(kept.worker, 8, 1), target.remote()).wait()
    if left == "a receive on a long connection":
        send_past_half_of_the_psns(client, kept.endpoint)
        send_past_half_of_the_psns(kept.worker, kept.served)
    if left == "a send":
        kept.served.send(None)
    kept.served.receive(inbox)
    kept.leave()

    kept.pull()
    with client.resume_endpoint("w", kept.id) as successor:
        successor.write(filled(client, 8, 2), target.remote()).wait()
        assert target.memory == pattern(8, 2)
    kept.pull()
