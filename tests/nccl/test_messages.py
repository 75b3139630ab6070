"""The bytes that arrive, on soft and on Soft-RoCE between two daemons."""

import itertools
import random

import pytest

from tests.nccl.support import (
    INVALID_USAGE, MIB, REMOTE_ERROR, SYSTEM_ERROR, check_transfer, contents, fails, join,
    on_rxe_too, rxe_too, stopped)
from tests.support import MACHINE, pattern, wait_until

each_kind = pytest.mark.parametrize("version, on_gpu", [
    (8, False), rxe_too(8, True), rxe_too(10, False), (10, True)])


def exchange(sender, receiver, sends, receives, depth=32):
    """Runs both lists at once, and returns the sizes that the receiver is told."""
    sender.start("end.run(end.send, sends, 8 * depth)", sends=sends, depth=depth)
    received = receiver.run("end.run(end.receive, receives, depth)", receives=receives, depth=depth)
    assert sender.result() == [[size] for _, size, *_ in sends]
    return received


def placed(size, source, moves):
    """The receiver's buffer after each (to, from, size)."""
    expected = bytearray(size)
    for to, start, length in moves:
        expected[to:to + length] = source[start:start + length]
    return expected


@each_kind
def test_messages_of_every_size_arrive_and_touch_nothing_else(ranks, version, on_gpu):
    sender, receiver = ranks(version)
    room, count = (16 * MIB, 1000) if MACHINE == "host" else (2 * MIB, 300)
    join(sender, receiver, room, on_gpu)
    sizes = [0, 1, 7, 8, 129, 4096, 0, 65537, room // 2 + 3]
    sizes += random.Random(1).choices([0, 16, 100, 2048, 5000], k=count)
    # Each receive is larger than its message, and the gaps must stay as they are.
    places = list(itertools.accumulate((size + 24 for size in sizes), initial=0))
    moves = [(place, index, size) for index, (place, size) in enumerate(zip(places, sizes))]
    received = exchange(sender, receiver, [(start, size) for _, start, size in moves],
                        [[(to, size + 24)] for to, _, size in moves])
    assert received == [[size] for size in sizes]
    assert contents(receiver) == placed(room, pattern(room), moves)


@each_kind
def test_grouped_receives_match_by_tag(ranks, version, on_gpu):
    sender, receiver = ranks(version)
    join(sender, receiver, MIB, on_gpu)
    chance, slots = random.Random(2), itertools.count(0, 512)
    groups = [[(next(slots), chance.randrange(500), tag) for tag in range(chance.randint(1, 8))]
              for _ in range(300 if MACHINE == "host" else 30)]
    sends = [message for group in groups for message in chance.sample(group, len(group))]
    received = exchange(sender, receiver, sends,
                        [[(offset, 512, tag) for offset, _, tag in group] for group in groups])
    assert received == [[size for _, size, _ in group] for group in groups]
    assert contents(receiver) == placed(MIB, pattern(MIB), [(at, at, n) for at, n, _ in sends])


def test_staging_copies_only_the_bytes_of_the_message(ranks):
    sender, receiver = ranks()
    join(sender, receiver, 4096)
    check_transfer(sender, receiver, 4096)  # The staging buffer now holds other bytes.
    receiver.run("end.fill(1)")
    exchange(sender, receiver, [(0, 100)], [[(1000, 2000)]])
    before = pattern(4096, seed=1)
    assert contents(receiver) == before[:1000] + pattern(4096)[:100] + before[1100:]


def test_all_requests_can_be_in_flight_and_then_the_answer_is_to_try_again(ranks):
    sender, receiver = ranks()
    join(sender, receiver)
    assert receiver.run("""
        requests = [until(lambda: end.receive((8 * i, 8))) for i in range(256)]
        end.receive((0, 8))""") is None
    sender.run("requests = [until(lambda: end.send(8 * i, 8)) for i in range(256)]")
    for process in sender, receiver:
        assert process.run("[end.wait(each) for each in reversed(requests)]") == [[8]] * 256
    assert contents(receiver)[:2048] == pattern(MIB)[:2048]


@on_rxe_too
def test_nothing_goes_on_the_wire_for_a_receiver_that_is_late(ranks):
    sender, receiver = ranks()
    join(sender, receiver)
    # A send that never starts cannot meet an RNR delay, or run out of retries.
    assert sender.run("{end.send(0, 8) for _ in range(100)}") == {None}
    receiver.run("request = end.receive((0, 8, 5))")
    assert sender.run("{end.send(0, 8, tag=4) for _ in range(100)}") == {None}
    # Nor does a posted receive need any more of the receiver's attention.
    with stopped(receiver):
        assert sender.run("end.wait(until(lambda: end.send(0, 8, tag=5)))") == [8]
    assert receiver.run("end.wait(request)") == [8]
    assert contents(receiver)[:8] == pattern(MIB)[:8]


def test_no_call_of_the_proxy_waits_for_the_daemon(ranks, daemons):
    sender, receiver = ranks()
    join(sender, receiver, on_gpu=True)
    receiver.run("first = end.receive((0, 8)); second = end.receive((8, 8))")
    sender.run("end.wait(until(lambda: end.send(0, 8)))")
    with stopped(*daemons):
        handle = receiver.run("listener, handle = net.listen(); handle")
        assert sender.run("{net.connect(handle) for _ in range(100)}", handle=handle) == {None}
        assert receiver.run("""
            third = end.receive((16, 8))
            flush = net.flush(comm, end.region, end.memory.address, 8)
            net.accept(listener), net.test(second), net.test(third), net.test(flush)
            """) == (None,) * 4
        assert sender.run("request = end.send(8, 8); request and net.test(request)") is None
    sender.run("request or until(lambda: end.send(8, 8)); until(lambda: net.connect(handle)).value")
    receiver.run("until(lambda: net.accept(listener)); end.wait(second); end.wait(flush)")
    assert contents(receiver)[:16] == pattern(MIB)[:16]


@on_rxe_too
def test_a_buffer_on_many_connections_is_one_region_and_one_charge(ranks, daemons):
    sender, receiver = ranks()
    join(sender, receiver, 4 * MIB, on_gpu=True)
    receiver.run("first = end")
    before = daemons[1].totals()
    handles = receiver.run("made = [net.listen() for _ in range(3)]; [h for _, h in made]")
    sender.run("comms = [until(lambda: net.connect(each)) for each in handles]", handles=handles)
    receiver.run("comms = [until(lambda: net.accept(each)) for each, _ in made]")
    connected = daemons[1].totals()
    assert connected["bytes"] - before["bytes"] < MIB
    receiver.run("""
        ends = [End(net, "recv", each, first.memory) for each in comms]
        part = net.register(comms[0], first.memory, offset=1 << 20, size=4096)""")
    assert daemons[1].totals() == connected

    # It lasts until its last registration has gone.
    receiver.run("first.deregister(); end = ends[2]; [each.deregister() for each in ends[:2]]")
    sender.run("end = End(net, 'send', comms[2], end.memory)")
    check_transfer(sender, receiver)
    receiver.run("end.deregister()")
    assert daemons[1].totals() == connected
    receiver.run("net.deregister(comms[0], part)")
    assert daemons[1].totals()["bytes"] <= connected["bytes"] - 4 * MIB


@on_rxe_too
def test_a_buffer_on_two_nics_is_charged_once(daemons, start_daemon, rank):
    # In the guest, `daemons` has added rxe1.
    daemon = start_daemon(devices=["soft", "soft"] if MACHINE == "host" else ["rxe0", "rxe1"])
    process = rank(daemon)
    process.run("""
        listener, handle = net.listen(device=1)
        out = until(lambda: net.connect(handle, device=0))
        into = until(lambda: net.accept(listener))
        memory = Memory(4 << 20, on_gpu=True)
        source, target = End(net, "send", out, memory), End(net, "recv", into, memory)
        source.fill(0)
        request = target.receive((8192, 100))
        source.wait(until(lambda: source.send(0, 100))), target.wait(request)""")
    assert process.run("memory.bytes[8192:8292]") == pattern(4 * MIB)[:100]
    assert 4 * MIB <= daemon.totals()["bytes"] < 5 * MIB
    with fails(INVALID_USAGE, "registered for another NIC"):
        process.run("net.receive(into, source.region, (memory.address, 8, 0))")


@on_rxe_too
def test_a_flush_reads_from_the_gpu_and_is_needless_for_host_memory(ranks, daemons):
    sender, receiver = ranks()
    join(sender, receiver, on_gpu=True)
    check_transfer(sender, receiver)
    receiver.run("""
        flush = lambda: net.flush(comm, end.region, end.memory.address + 999, 1)
        [end.wait(each) for each in [flush() for _ in range(count)]]""",
                 count=300 if MACHINE == "host" else 3)
    # Only a flush that really reads can notice this.
    for region in daemons[1].json("regions")["regions"]:
        if "NCCL GPU buffer" in str(region):
            daemons[1].ctl("revoke", "region", region["id"])
    with fails(SYSTEM_ERROR, "cannot flush.*revoked"):
        receiver.run("end.wait(flush())")
    assert receiver.run("""
        end = End(net, "recv", comm, Memory(4096))
        flush()""") is None


STEPS = ["sender.deregister", "sender.close", "receiver.deregister", "receiver.close"]


@pytest.mark.parametrize("on_gpu, in_flight", [
    (False, False), (False, True), (True, False), rxe_too(True, True)])
def test_teardown_in_every_order_gives_everything_back(ranks, daemons, on_gpu, in_flight):
    processes = dict(zip(["sender", "receiver"], ranks()))
    sender, receiver = processes.values()
    for order in itertools.permutations(STEPS):
        join(sender, receiver, 65536, on_gpu)
        if in_flight:
            receiver.run("[end.receive((4096 * i, 4096)) for i in range(8)]; None")
            sender.run("[until(lambda: end.send(0, 4096)) for _ in range(4)]; None")
        for step in order:
            who, what = step.split(".")
            processes[who].run(f"end.{what}()")
    for daemon in daemons:
        daemon.wait_for(regions=0, leases=0, bytes=0)
        wait_until(lambda: not daemon.json("endpoints")["endpoints"], "no endpoints")


@pytest.mark.parametrize("leaves", ["closes", rxe_too("dies")])
def test_what_a_sender_finished_arrives_although_it_has_left(ranks, daemons, leaves):
    sender, receiver = ranks()
    join(sender, receiver)
    receiver.run("requests = [end.receive((100 * i, 100)) for i in range(21)]")
    sender.run("end.run(end.send, [(100 * i, 100) for i in range(20)], 8)")
    sender.run("end.close()") if leaves == "closes" else sender.kill()
    with fails(REMOTE_ERROR, "the peer has exited"):
        receiver.run("end.wait(requests.pop())")
    assert receiver.run("[end.wait(each) for each in requests]") == [[100]] * 20
    assert contents(receiver)[:2000] == pattern(MIB)[:2000]


def test_the_operator_sees_that_it_is_nccl(ranks, daemons):
    sender, receiver = ranks()
    join(sender, receiver, on_gpu=True)
    receiver.run("staged = net.register(comm, Memory(4096))")
    assert "NCCL send to 127.0.0.1" in daemons[0].ctl("endpoints").stdout
    assert "NCCL receive from 127.0.0.1" in daemons[1].ctl("endpoints").stdout
    assert all("NCCL" in str(each) for each in daemons[1].json("regions")["regions"])
    regions = daemons[1].ctl("regions").stdout
    assert "NCCL GPU buffer" in regions and "NCCL staging" in regions
