"""The client's cache and its recovery, proved by what a peer's NIC can reach."""

import os

import pytest

import rdmareg
from tests.support import PAGE, Status, pattern, udmabuf


def write(peer, client, address, rkey, data):
    with peer.pair(client.endpoint()):
        return peer.write(address, rkey, data)


def test_a_kept_key_reaches_its_slice_until_the_flush(client, peer):
    block = client.allocate(2 * PAGE)
    with client.register(block.memory[PAGE - 50:PAGE + 50], "w", keep=True) as lease:
        address, rkey = lease.address, lease.rkey
    assert write(peer, client, address, rkey, pattern(100)) == Status.SUCCESS
    assert write(peer, client, address, rkey, bytes(101)) == Status.REMOTE_ACCESS_ERROR
    client.flush()
    assert write(peer, client, address, rkey, bytes(100)) == Status.REMOTE_ACCESS_ERROR
    assert block.memory == bytes(PAGE - 50) + pattern(100) + bytes(PAGE - 50)


def test_a_closed_dmabuf_gets_working_keys_after_a_restart(daemon, client, peer):
    fd, memory = udmabuf(PAGE)
    lease = client.register_fd(fd, 100, 8, "w")
    os.close(fd)
    assert lease.path == "dmabuf"
    old = lease.address, lease.rkey
    daemon.restart()
    client.reconnect()
    assert write(peer, client, lease.address, lease.rkey, b"new keys") == Status.SUCCESS
    assert write(peer, client, *old, b"old keys") == Status.REMOTE_ACCESS_ERROR
    assert memory[100:108] == b"new keys"


@pytest.mark.stock
def test_a_nic_without_dmabuf_says_so(client):
    fd, _ = udmabuf(PAGE)
    with pytest.raises(rdmareg.Error, match="dma-buf") as caught:
        client.register_fd(fd)
    os.close(fd)
    assert caught.value.reason == "unsupported" and client.allocate(PAGE).valid
