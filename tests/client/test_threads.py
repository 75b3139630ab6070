"""One thread's calls neither fail nor stall another's."""

from concurrent.futures import ThreadPoolExecutor

import rdmareg
from tests.support import DEADLINE, wait_until


def test_many_threads_make_endpoints_at_once(client):
    with ThreadPoolExecutor(32) as threads:
        endpoints = list(threads.map(lambda _: client.endpoint(), range(200)))
    assert len({endpoint.address.qp_number for endpoint in endpoints}) == 200


def test_waiting_opens_leave_room_for_the_commit_that_they_wait_for(daemon):
    started = []

    def wait():
        started.append(True)
        return bytes(client.open("weights", wait=DEADLINE).memory[:5])

    with rdmareg.connect(daemon.client_dir) as client, ThreadPoolExecutor(80) as threads:
        opens = [threads.submit(wait) for _ in range(80)]
        wait_until(lambda: len(started) == 80, "every thread to wait")
        daemon.status()
        draft = client.create("weights", 4096)
        draft.memory[:5] = b"ready"
        draft.commit()
        assert [found.result() for found in opens] == [b"ready"] * 80
        client.remove("weights")
