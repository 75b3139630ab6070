"""Calls that a silent daemon cuts short."""

import rdmareg
from tests.client.helpers import stopped
from tests.transfer.support import fails, pair


def test_an_endpoint_stays_open_until_the_daemon_has_closed_it(daemon):
    with rdmareg.connect(daemon.client_dir, timeout=3) as client:
        a, _b = pair(client)
        lease = client.allocate(8)
        receive = a.receive(lease)
        with stopped(daemon):
            with fails("timeout"):
                a.close()
            assert a.queue.poll() == []
            with fails("busy"):
                lease.release()
        a.close()
        with fails("flushed"):
            receive.wait()
        lease.release()
