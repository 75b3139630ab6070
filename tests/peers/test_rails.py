"""Striping, failover, the fall back to TCP, and what an operator has decided."""

import pytest
import rdmareg

from tests.peers.support import MIB, joined, refused, wait_for_event
from tests.support import pattern, wait_until

SIZE = 16 * MIB


def check_write(pair, pool, remote, source, seed):
    source.memory[:] = pattern(source.length, seed)
    pair.peer.write(source, remote).wait()
    assert pool.memory == source.memory


@pytest.mark.parametrize("nics, queue_pairs, rails", [(2, 1, 4), (1, 3, 3), (4, 1, 4)])
def test_one_transfer_uses_every_nic(start_daemon, nics, queue_pairs, rails):
    daemon = start_daemon(devices=["soft"] * nics)
    with joined(daemon, daemon, queue_pairs=queue_pairs) as pair:
        pair.wait_for_rails(rails)
        check_write(pair, *pair.offer(SIZE), pair.here.allocate(SIZE), 1)
        used = [rail for rail in pair.peer.rails if rail.bytes]
        names = {f"soft{index}" for index in range(nics)}
        assert {rail.device for rail in used} == {rail.peer_device for rail in used} == names
        assert len(used) >= queue_pairs and pair.moved("rdma") == SIZE


def test_small_transfers_take_the_nics_nearest_the_memory(start_daemon):
    daemon = start_daemon(devices=["soft"] * 3)
    with joined(daemon, daemon) as pair:
        pair.server.offer("pool", pair.there.allocate(8, "w", devices="soft2"))
        remote, source = pair.peer.lookup("pool"), pair.here.allocate(8, devices="soft0")

        def took_them():
            pair.peer.write(source, remote).wait()
            return [r for r in pair.peer.rails if (r.device, r.peer_device) == ("soft0", "soft2")
                    and r.bytes]

        wait_until(took_them)


def test_a_slow_rail_gets_less(start_daemon):
    daemon = start_daemon(devices=["soft:speed_mbps=1000", "soft"])
    with joined(daemon, daemon) as pair:
        pair.wait_for_rails(4)
        check_write(pair, *pair.offer(4 * MIB), pair.here.allocate(4 * MIB), 1)
        assert max(pair.peer.rails, key=lambda rail: rail.bytes).device == "soft1"


@pytest.mark.parametrize("staged", [False, True])
@pytest.mark.parametrize("fault", ["link_down", "removed"])
def test_transfers_survive_a_nic_and_use_it_when_it_returns(start_daemon, faults, fault, staged):
    daemon, count = start_daemon(devices=faults.devices), 24
    with joined(daemon, daemon) as pair:
        pair.wait_for_rails(4)
        # Both leases are on the NIC that fails, and only there.
        target = bytearray(count * MIB) if staged else pair.there.allocate(count * MIB).memory
        pair.server.offer("pool", pair.there.register(target, devices="soft0"), "rw")
        remote, source = pair.peer.lookup("pool"), pair.here.allocate(count * MIB, devices="soft0")
        source.memory[:] = pattern(count * MIB)
        for index in range(count):
            if index == 4:
                faults.start(0, fault)
            pair.peer.write((source, index * MIB, MIB), remote, index * MIB, b"%d" % index)
        for index in range(count):
            assert pair.server.next_notice().data == b"%d" % index
            assert target[:(index + 1) * MIB] == source.memory[:(index + 1) * MIB]
        pair.wait_for_rails(1)
        assert "soft0" in wait_for_event(pair.here, "rail_down").message
        source.memory[:] = bytes(count * MIB)
        pair.peer.read(source, remote).wait()
        assert source.memory == pattern(count * MIB)

        def on_soft0():
            return sum(rail.bytes for rail in pair.peer.rails if rail.device == "soft0")

        before = on_soft0()
        faults.stop(0, fault)
        wait_for_event(pair.here, "rail_up")
        wait_until(lambda: pair.peer.write(source, remote).wait() and on_soft0() > before)
        assert (pair.notices(), pair.moved("tcp")) == ([], 0)


def test_a_rail_that_cannot_be_closed_holds_its_transfer_back(start_daemon, faults):
    """Until the queue pair is gone, its bytes could still land after the repeated ones."""
    daemon = start_daemon(devices=faults.devices)
    with joined(daemon, daemon) as pair:
        pair.wait_for_rails(4)
        pool, remote = pair.offer(SIZE)
        source = pair.source(pattern(SIZE))
        pair.peer.write(source, remote).wait()
        faults.start(0, "hang_reset")
        write = pair.peer.write_pages([rdmareg.Pages(source, remote, [0], [0], SIZE)] * 50, b"all")
        faults.start(0, "link_down")
        wait_for_event(pair.here, "rail_down")
        wait_until(lambda: write.done or pair.moved("rdma") >= 50 * SIZE)
        if pair.moved("rdma") < 51 * SIZE:
            assert not write.done and pair.notices() == []
        faults.stop(0, "hang_reset")
        write.wait()
        assert pair.notices() == [b"all"] and pool.memory == source.memory


def test_with_no_link_left_the_bytes_go_over_tcp(start_daemon, faults):
    daemon = start_daemon(devices=faults.devices[:1])
    with joined(daemon, daemon) as pair:
        memory = *pair.offer(SIZE), pair.here.allocate(SIZE)
        faults.start(0, "link_down")
        pair.wait_for_rails(0)
        check_write(pair, *memory, 1)
        assert "port is down" in wait_for_event(pair.here, "tcp_fallback").message
        assert [(rail.kind, rail.state, rail.bytes) for rail in pair.peer.rails] == [
            ("rdma", "down", 0), ("tcp", "up", SIZE)]
        faults.stop(0, "link_down")
        pair.wait_for_rails(1)
        check_write(pair, *memory, 2)
        assert [(r.state, r.bytes) for r in pair.peer.rails] == [("up", SIZE), ("idle", SIZE)]


def test_two_soft_daemons_say_that_they_use_tcp(daemons):
    with joined(*daemons) as pair:
        assert [(rail.kind, rail.state) for rail in pair.peer.rails] == [("tcp", "up")]
        assert pair.server.address in wait_for_event(pair.here, "tcp_fallback").message


@pytest.mark.parametrize("options", [{"tcp": False}, {"listen": {"tcp": False}}])
def test_either_side_can_forbid_tcp(daemons, options):
    with refused("peer", "no RDMA path.*forbids TCP"), joined(*daemons, **options):
        pass


@pytest.mark.parametrize("side", [0, 1])
def test_a_drain_does_not_lead_to_tcp(start_daemon, side):
    both = start_daemon(), start_daemon()
    both[side].ctl("drain", "device", "soft0")
    with refused("draining"), joined(*both):
        pass


def test_a_denial_does_not_lead_to_tcp(start_daemon):
    daemon = start_daemon('[defaults]\npeers = ["198.51.100.0/24"]')
    with refused("denied"), joined(daemon, daemon):
        pass


@pytest.mark.parametrize("what", ["offer", "pool", "source", "dialler", "server"])
def test_a_revocation_leads_neither_to_tcp_nor_to_new_regions(start_daemon, kind, what):
    near = start_daemon(devices=["soft", "soft"])
    far = start_daemon() if kind == "tcp" else near
    with joined(near, far) as pair:
        pool = pair.there.allocate(MIB, label="pool")
        source = pair.here.allocate(MIB, label="source")
        pair.server.offer("pool", pool, "w")
        remote = pair.peer.lookup("pool")
        check_write(pair, pool, remote, source, 1)

        daemon = near if what in ("source", "dialler") else far
        label = {"dialler": "source", "server": "pool"}.get(what, what)
        region, holder = next((region, holder) for region in daemon.json("regions")["regions"]
                              for holder in region["holders"] if holder["label"] == label)
        newest = max(each["id"] for each in daemon.json("regions")["regions"])
        daemon.ctl("revoke", *(("region", region["id"]) if label == what
                               else ("client", holder["client"])))
        source.memory[:] = pattern(MIB, 2)
        # An offer's regions are revoked one at a time, and its others end when the server hears.
        if what in ("offer", "pool"):
            wait_until(lambda: not any(holder["label"] == "offer" for holder in holders(daemon)))
        for _ in range(2):
            with refused("revoked"):
                pair.peer.write(source, remote).wait()
        assert pool.memory == pattern(MIB, 1)
        assert all(each["id"] <= newest for each in daemon.json("regions")["regions"])
        assert pair.moved("tcp") == (MIB if kind == "tcp" else 0)


def holders(daemon):
    return [holder for region in daemon.json("regions")["regions"] for holder in region["holders"]]
