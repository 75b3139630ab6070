"""Calls that Ctrl-C or a silent daemon cuts short."""

import pytest

import rdmareg
from rdmareg._transfer import operations as _operations, queue as _queue
from tests.client.helpers import stopped
from tests.transfer.support import fails, filled, pair


def interrupt(monkeypatch, module, name):
    """Ctrl-C arrives as the C function next succeeds."""
    function = getattr(module, name)

    def call(*arguments):
        function(*arguments)
        monkeypatch.undo()
        raise KeyboardInterrupt

    monkeypatch.setattr(module, name, call)


@pytest.mark.parametrize("through_queue", [False, True])
def test_an_interrupted_wait_loses_no_completion(client, monkeypatch, through_queue):
    a, _b = pair(client)
    far = client.allocate(8, "w")
    write = a.write(filled(client, 8), far.remote())
    interrupt(monkeypatch, *((_queue, "_wait") if through_queue else (_operations, "_await")))
    with pytest.raises(KeyboardInterrupt):
        (a.queue if through_queue else write).wait()
    if through_queue:
        assert [completion.length for completion in a.queue.poll()] == [8]
    assert write.wait().length == 8


def test_waiting_for_a_lost_completion_times_out(client):
    a, _b = pair(client)
    far = client.allocate(8, "w")
    write = a.write(filled(client, 8), far.remote())
    _operations._await(a._handle, write._record.number, _queue.NativeCompletion(), 0)
    with fails("timeout", "interrupted"):
        write.wait(0.05)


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
