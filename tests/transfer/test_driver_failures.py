"""The daemon, its driver or its memory fails, and operations must end for the true cause."""

import contextlib
import fcntl
import os

import pytest

import rdmareg
from rdmareg import Pages
from tests.support import pattern
from tests.transfer.support import canaries, connect, fails, filled, only, pair, rejoin


def test_a_queue_pair_that_cannot_be_reset_is_destroyed_before_its_receive_ends(
        start_daemon, tmp_path):
    with connect(start_daemon(devices=[f"soft:faults={tmp_path}"])) as client:
        a, b = pair(client, ack_timeout_us=1000)
        inbox = canaries(client, 8)
        receive = b.receive(inbox)
        (tmp_path / "fail_reset").touch()
        b.reset()
        with fails("flushed"):
            receive.wait()
        (tmp_path / "fail_reset").unlink()  # Or the other queue pair is replaced too when it fails.
        with fails("peer"):
            a.send(filled(client, 8)).wait()
        assert inbox.memory == only(8)

        rejoin(a, b)
        a.write(None, None).wait()


@pytest.mark.parametrize("call", ["reset", "close"])
def test_operations_keep_their_leases_while_the_nic_will_not_let_go(start_daemon, tmp_path, call):
    with connect(start_daemon(devices=[f"soft:faults={tmp_path}"])) as client:
        a, b = pair(client)
        source, first, second = filled(client, 8), canaries(client, 8), canaries(client, 8)
        filled_anyway, idle = b.receive(first), b.receive(second)
        faults = [tmp_path / "fail_reset", tmp_path / "fail_create"]
        for fault in faults:
            fault.touch()
        with fails("device", "injected"):
            getattr(b, call)()
        with fails("busy"):
            second.release()
        a.send(source).wait()
        assert filled_anyway.wait().length == 8 and first.memory == pattern(8)

        for fault in faults:
            fault.unlink()
        getattr(b, call)()
        with fails("flushed"):
            idle.wait()
        second.release()


@pytest.mark.native("it cannot map huge pages")
def test_a_huge_page_that_cannot_be_had_fails_the_operation(daemon, client):
    with open("/proc/meminfo") as meminfo:
        if "HugePages_Free: 0" not in (" ".join(line.split()) for line in meminfo):
            pytest.skip("needs a kernel with hugetlbfs and no free huge page")
    fd = os.memfd_create("huge", os.MFD_ALLOW_SEALING | os.MFD_HUGETLB)
    os.ftruncate(fd, os.fstatvfs(fd).f_bsize)
    fcntl.fcntl(fd, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK)
    with open(f"/proc/self/fd/{fd}", "rb") as read_only:  # Or the library would allocate the page.
        huge = client.register_fd(read_only.fileno())
    os.close(fd)
    a, b = pair(client)
    target = canaries(client, 8, "w")
    with fails("unsupported", "cannot reach this memory"):
        a.write((huge, 0, 8), target.remote()).wait()
    rejoin(a, b)
    a.write(filled(client, 8), target.remote()).wait()
    assert target.memory == pattern(8)


def test_at_sigterm_operations_fail_as_unavailable(start_daemon):
    size, reasons = 1 << 18, set()
    for _ in range(3):
        daemon = start_daemon()
        with connect(daemon) as target, connect(daemon) as client:
            queue, source, sink = client.queue(), client.allocate(size), target.allocate(size, "w")
            pairs = [(client.endpoint(queue=queue), target.endpoint()) for _ in range(8)]
            for a, b in pairs:
                rejoin(a, b)
            for a, _b in pairs:
                a.write_pages(Pages(source, sink.remote(), [0] * 2000, [0] * 2000, size))
            assert daemon.stop() == 0
            with contextlib.suppress(rdmareg.Error):
                while done := queue.poll():
                    reasons.update(each.error.reason for each in done if each.error)
    assert reasons == {"unavailable"}
