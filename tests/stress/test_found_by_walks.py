"""Races that a walk found, each held open so that it shows on every run."""

from tests.support import PAGE, pattern
from tests.transfer.support import connect, pair


def test_a_dropped_staged_lease_keeps_its_bytes_while_its_key_works(start_daemon, tmp_path):
    daemon = start_daemon(devices=[f"soft:faults={tmp_path}"])
    with connect(daemon) as owner, connect(daemon) as reader:
        near, _far = pair(reader)
        arrived = reader.allocate(PAGE)
        lease = owner.register(bytearray(pattern(PAGE)), "r", exact=True, allow_staging=True)
        remote = lease.remote()
        (hang := tmp_path / "hang_deregister").touch()
        try:
            del lease
            near.read(arrived, remote).wait()
        finally:
            hang.unlink()
        assert arrived.memory == pattern(PAGE)
