"""A child can neither use, disturb nor prolong its parent's registrations."""

import os
import signal
from pathlib import Path

import pytest

PARENT = """
    import ast, sys, threading, time

    before = set(os.listdir("/proc/self/fd"))
    client = rdmareg.connect()
    client.fileno()
    fd = memfd(4096)
    lease = client.register_fd(fd, access="rw")
    os.close(fd)
    block = client.allocate(4096, "r")
    view = block.memory
    view[:6] = b"parent"

    def in_child(function):
        reader, writer = os.pipe()
        if (pid := os.fork()) == 0:
            try:
                os.write(writer, repr(function()).encode())
            finally:
                os._exit(0)
        os.close(writer)
        with open(reader) as result:
            os.waitpid(pid, 0)
            return ast.literal_eval(result.read())

    def reason(call):
        try:
            call()
        except rdmareg.Error as error:
            return error.reason
"""


@pytest.fixture
def parent(daemon, spawn):
    process = spawn(daemon)
    process.run(PARENT)
    return process


def test_every_inherited_handle_says_forked(parent):
    assert parent.run("""in_child(lambda: {reason(call) for call in [
        lambda: lease.rkey, lease.release, lambda: client.register(view, "r"), client.flush,
        lambda: client.allocate(1), client.reconnect, client.process_events, client.fileno]})
    """) == {"forked"}


def test_a_child_that_closes_writes_and_connects_leaves_the_parent_alone(daemon, parent):
    assert parent.run("""
        def meddle():
            global client, lease, block
            seen = bytes(view[:6])
            view[:6] = b"child!"
            with rdmareg.connect() as own, own.allocate(4096) as mine:
                client.close()
                del client, lease, block
                return seen, mine.valid, len(own.devices())
        in_child(meddle)
    """) == (b"parent", True, 1)
    assert parent.run("lease.valid, bytes(view[:6]), client.allocate(1).valid") == (
        True, b"parent", True)
    daemon.wait_for(clients=1, leases=2)


def test_a_child_inherits_no_descriptor(parent):
    # Beyond those from before, it has the two ends of its pipe.
    assert parent.run("in_child(lambda: len(os.listdir('/proc/self/fd')) - len(before))") == 2


@pytest.mark.parametrize("start", [
    "os.fork() or time.sleep(600) or os._exit(0)",
    "os.posix_spawnp('sleep', ['sleep', '600'], os.environ)",
], ids=["fork", "exec"])
def test_a_surviving_child_prolongs_nothing(daemon, parent, start):
    child = parent.run(start)
    try:
        parent.kill()
        daemon.wait_for(clients=0, regions=0)
        assert Path(f"/proc/{child}/fd/0").exists(), "the child is still running"
    finally:
        os.kill(child, signal.SIGKILL)


def test_forking_amid_other_threads_calls_leaves_the_child_able_to_work(parent):
    assert parent.run("""
        done = False
        def churn():
            while not done:
                client.allocate(4096).release()
                lease.rkey
        threads = [threading.Thread(target=churn) for _ in range(3)]
        for thread in threads:
            thread.start()
        work = lambda: (reason(lease.check), rdmareg.connect().allocate(1).valid)
        results = {in_child(work) for _ in range(30)}
        done = True
        for thread in threads:
            thread.join()
        results
    """) == {("forked", True)}
