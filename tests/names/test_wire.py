"""What only a client other than our library can send."""

import contextlib
import fcntl
import os

import grpc
import pytest

from tests.daemon.service.wire import WireClient, call_reason
from tests.support import DEADLINE, PAGE, memfd

from proto import names_pb2 as pb, names_pb2_grpc  # Made by importing `wire`.

VMM = {"gpu": "GPU-0", "allocation_bytes": PAGE}


@pytest.fixture
def wire(daemon):
    with contextlib.closing(WireClient(daemon.client_dir)) as wire:
        yield wire


def create(wire, *fds, name="weights", metadata=b"", **part):
    """Sends and closes the descriptors."""
    ids = dict(zip(["buffer_id", "shareable_id"], map(wire.send, fds)))
    for fd in fds:
        os.close(fd)
    first = pb.NewNamePart(part=pb.NamePart(**{"length": PAGE, **part}), **ids)
    return names_pb2_grpc.NamesStub(wire.channel).CreateName(
        pb.CreateNameRequest(name=name, first=first, metadata=metadata),
        metadata=wire.metadata, timeout=DEADLINE)


def not_memory():
    return os.eventfd(0)


def page():
    return memfd(PAGE)


def growing():
    return memfd(PAGE, seals=fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_SEAL)


@pytest.mark.parametrize("makers, fields, reason", [
    ([page], {"name": "a b"}, "invalid"),
    ([page], {"metadata": bytes(4097)}, "invalid"),
    ([page], {"length": PAGE + 1}, "range"),
    ([page], {"length": 1, "offset": 1}, "descriptor"),
    ([page], {"gpu": "G" * 65}, "invalid"),
    ([page], {"ipc_handle": b"x"}, "invalid"),
    ([page], VMM, "invalid"),
    ([page, page], {}, "invalid"),
    ([not_memory], {}, "descriptor"),
    ([growing], {}, "descriptor"),
    ([page, not_memory], VMM, "descriptor"),
    ([page, lambda: os.open("/dev/null", os.O_RDWR)], VMM, "descriptor"),
    ([page, lambda: memfd(100 * PAGE)], VMM, "descriptor"),
])
def test_a_bad_part_is_refused_and_leaves_nothing(wire, makers, fields, reason):
    before = wire.usage()
    with pytest.raises(grpc.RpcError) as refusal:
        create(wire, *(make() for make in makers), **fields)
    assert call_reason(refusal.value) == reason
    assert wire.usage() == before


def test_all_of_a_memfd_is_charged_and_it_can_no_longer_grow(wire):
    with open(memfd(100 * PAGE), "r+b") as file:
        create(wire, os.dup(file.fileno()), length=1)
        assert (wire.usage()["bytes"], wire.usage()["descriptors"]) == (100 * PAGE, 1)
        with pytest.raises(PermissionError):
            file.truncate(101 * PAGE)
