"""Before Linux 6.2, the kernel pins all memory as if for writing."""

import fcntl
import os

import pytest

import rdmareg
from tests.support import PAGE, memfd

pytestmark = pytest.mark.stock


def sent(client, lease):
    with client.endpoint() as near, client.endpoint() as far, client.allocate(5, "w") as sink:
        near.connect(far.address)
        far.connect(near.address)
        near.write(lease, sink.remote()).wait()
        return bytes(sink.memory)


def test_read_only_memory_registers(client):
    assert sent(client, client.register(b"hello")) == b"hello"


def test_a_read_only_region_is_the_memory_and_no_copy_of_it(client):
    with open(memfd(PAGE), "r+b", buffering=0) as file:
        lease = client.register_fd(file.fileno(), 0, 5, "r", local_write=False)
        file.write(b"later")
        assert sent(client, lease) == b"later"


def test_a_memfd_that_is_sealed_against_writing_registers(client):
    with open(memfd(PAGE), "r+b", buffering=0) as file:
        file.write(b"fixed")
        fcntl.fcntl(file, fcntl.F_ADD_SEALS, fcntl.F_SEAL_WRITE)
        assert sent(client, client.register_fd(file.fileno(), 0, 5, "r")) == b"fixed"


def test_a_read_only_descriptor_works_or_is_refused_with_the_remedy(client):
    with open(memfd(PAGE), "r+b", buffering=0) as file:
        with open(f"/proc/self/fd/{file.fileno()}", "rb") as read_only:
            if tuple(map(int, os.uname().release.split(".")[:2])) < (6, 2):
                with pytest.raises(rdmareg.Error, match="before Linux 6.2"):
                    client.register_fd(read_only.fileno(), 0, 5, "r")
                return
            lease = client.register_fd(read_only.fileno(), 0, 5, "r")
        file.write(b"later")
        assert sent(client, lease) == b"later"
