"""Only what was granted gets through, shown with a plain verbs peer's traffic."""

import concurrent.futures
import contextlib
import itertools
import os

import pytest
import rdmareg

from tests.support import DEADLINE, PAGE, Daemon, Status, pattern, udmabuf, wait_until

START, LENGTH = PAGE + 64, 256
BOUNDS = {"first": 0, "last": LENGTH - 8, "before": -8, "after": LENGTH}
NEEDS = {"read": "r", "write": "w", "fetch_add": "a", "compare_swap": "a"}


@pytest.fixture(scope="module")
def tenants():
    policy = "[tenants.owner]\ndirectory = true\n[tenants.other]\ndirectory = true\n"
    with Daemon(policy) as daemon, contextlib.ExitStack() as stack:
        folder = daemon.runtime_dir / "tenants"
        yield daemon, {name: stack.enter_context(rdmareg.connect(folder / name))
                       for name in ("owner", "other")}


def attempt(peer, operation, lease, offset, before):
    """Returns the status, and the 8 bytes that success leaves in place of `before`."""
    target, old = (lease.address + offset, lease.rkey), memoryview(before).cast("Q")[0]
    changed = memoryview(bytearray(before)).cast("Q")
    if operation == "read":
        status, seen = peer.read(*target, 8)
        assert seen == (before if status == Status.SUCCESS else bytes(8))
        return status, before
    changed[0] = (old + 1) % 2**64
    if operation == "write":
        return peer.write(*target, bytes(changed)), bytes(changed)
    status, _ = (peer.fetch_add(*target, 1) if operation == "fetch_add"
                 else peer.compare_swap(*target, old, changed[0]))
    return status, bytes(changed)


@pytest.mark.parametrize("access", ["", "r", "w", "a", "rwa"])
@pytest.mark.parametrize("through", ["owner", "other"])
def test_an_operation_needs_the_tenant_the_access_and_the_bounds(tenants, peer, through, access):
    _, clients = tenants
    expected = bytearray(pattern(2 * PAGE))
    fd, memory = udmabuf(2 * PAGE, expected)
    with (clients["owner"].register_fd(fd, START, LENGTH, access, exact=True) as lease,
          clients[through].allocate(8, "rwa") as control):
        os.close(fd)
        for operation, (bounds, offset) in itertools.product(NEEDS, BOUNDS.items()):
            case = f"{operation} at {bounds}"
            place = slice(START + offset, START + offset + 8)
            # One bad key breaks a queue pair, so each case has its own, and shows that it works.
            with peer.pair(clients[through].endpoint()):
                status, after = attempt(peer, operation, control, 0, bytes(control.memory))
                assert (status, bytes(control.memory)) == (Status.SUCCESS, after), case
                status, after = attempt(peer, operation, lease, offset, bytes(expected[place]))

            if through == "owner" and NEEDS[operation] in access and 0 <= offset < LENGTH:
                assert status == Status.SUCCESS, case
                expected[place] = after
            else:
                assert status == Status.REMOTE_ACCESS_ERROR, case
            assert memory[:] == expected, case


def test_no_byte_lands_after_a_revocation_in_mid_transfer(tenants, peer):
    daemon, clients = tenants
    size = 4 << 20
    fd, memory = udmabuf(size)
    lease = clients["owner"].register_fd(fd, 0, size, "w")
    os.close(fd)
    target, (region,) = (lease.address, lease.rkey), lease.regions.values()

    def write_until_refused():
        for turn in itertools.count():
            if status := peer.write(*target, bytes([turn % 255 + 1]) * size):
                return status

    with (peer.pair(clients["owner"].endpoint()), lease,
          concurrent.futures.ThreadPoolExecutor() as threads):
        writer = threads.submit(write_until_refused)
        wait_until(lambda: memory[-1], "a whole write to land")
        daemon.ctl("revoke", "region", region)
        at_return = memory[:]
        assert writer.result(DEADLINE) == Status.REMOTE_ACCESS_ERROR
        assert memory[:] == at_return
