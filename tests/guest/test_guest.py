"""The test bed itself: what every other guest test takes for granted."""

import subprocess

import pytest

from tests.support import ROOT, Peer, Status, pattern, public_folder


def test_bytes_cross_between_the_two_nics(peer, rxe1):
    with Peer(rxe1) as other:
        near, far = peer.open(), other.open()
        assert near.gid != far.gid
        peer.connect(*far)
        other.connect(*near)
        data = pattern(100_000)
        assert peer.write(other.address, other.rkey, data) == Status.SUCCESS
        assert other.memory[:len(data)] == data


@pytest.mark.host
@pytest.mark.uninstrumented  # QEMU would get the sanitizer too.
def test_a_command_runs_in_the_guest_as_it_would_here():
    shared, unshared = public_folder(), public_folder()
    arguments = ["two  words", "it's", '"$HOME"', "", "a\nb", "--stock"]
    script = f'printf "%s|" "$@"; cat >&2; pwd >{shared}/cwd; touch {unshared}/lost; exit 42'
    data = pattern(300_000)
    done = subprocess.run(
        [ROOT / "dev", "vm", "--no-build", "--share", shared, "sh", "-c", script, "sh", *arguments],
        input=data, capture_output=True)
    assert done.returncode == 42
    assert done.stdout.decode().split("|") == [*arguments, ""]
    assert done.stderr.endswith(data)  # After the progress of a first boot.
    assert (shared / "cwd").read_text() == f"{ROOT}\n"
    assert not (unshared / "lost").exists()
