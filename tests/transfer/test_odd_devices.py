"""Endpoints on NICs that hang, or lack something."""

from concurrent.futures import ThreadPoolExecutor

from tests.support import wait_until
from tests.transfer.support import canaries, connect, fails, filled, only, pair


def test_a_connect_that_hangs_in_the_driver_does_not_hold_up_a_revocation(start_daemon, tmp_path):
    daemon = start_daemon(devices=[f"soft:faults={tmp_path}"])
    with connect(daemon) as client, connect(daemon) as other, ThreadPoolExecutor() as pool:
        target, source = canaries(client, 8, "w"), filled(other, 8)
        remote = target.remote()
        writer, _served = pair(other, client)
        stuck = client.endpoint()
        (tmp_path / "hang_connect").touch()
        try:
            connecting = pool.submit(stuck.connect, bytes(stuck.address))
            wait_until(lambda: "degraded" in daemon.ctl("devices").stdout, "the call to hang")
            (region,) = (each["id"] for each in daemon.json("regions")["regions"]
                         if "w" in each["access"])
            daemon.ctl("revoke", "region", region)
            with fails("remote_access"):
                writer.write(source, remote).wait()
            assert bytes(target.memory) == only(8) and not connecting.done()
        finally:
            (tmp_path / "hang_connect").unlink()
        connecting.result()


def test_an_atomic_on_a_nic_without_them_is_refused_and_costs_nothing(start_daemon):
    with connect(start_daemon(devices=["soft:atomics=0"])) as client:
        a, _b = pair(client)
        source, target = filled(client, 8), canaries(client, 8, "wa")
        with fails("unsupported", "soft0 has no fetch-and-add"):
            a.fetch_add(source, target.remote(), 0, 1)
        a.write(source, target.remote()).wait()
        assert bytes(target.memory) == bytes(source.memory)
