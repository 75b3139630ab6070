"""What hosts send each other is read, and written, as the first release did."""

import ipaddress

import rdmareg

from tests.compatibility.interfaces import snapshot


def released_bytes(name):
    return bytes.fromhex(snapshot(name).read_text())


def test_an_address():
    address = rdmareg.Address(
        ipaddress.IPv6Address("2001:db8::7"), qp_number=0x123456, psn=0x654321, mtu=2048,
        lid=9, transport="uc", read_depth=4, epoch=0x1122334455667788)
    assert rdmareg.Address.parse(released_bytes("address")) == address
    assert bytes(address) == released_bytes("address")


def test_a_remote_descriptor():
    remote = rdmareg.Remote.parse(released_bytes("remote"))
    assert (remote.access, remote.path, remote.epoch) == ("ra", "dmabuf", 0x1122334455667788)
    assert [(part.address, part.length, part.rkey) for part in remote.segments] == [
        (7 << 40, 5 << 30, 0xA1B2C3D4), (9 << 40, 100, 77)]
    assert bytes(remote) == released_bytes("remote")


def test_a_manifest():
    released = snapshot("manifest").read_bytes().strip()
    manifest = rdmareg.Manifest.parse(released)
    assert (manifest.name, manifest.version, manifest.metadata) == ("weights", 3, b"\0meta")
    assert manifest.epoch == 0x1122334455667788
    assert [(bytes(part.remote), part.gpu) for part in manifest.parts] == [
        (released_bytes("remote"), "GPU-0"), (released_bytes("remote"), None)]
    assert bytes(manifest.stamp) == released_bytes("remote")
    assert bytes(manifest) == released
