"""The data path between real queue pairs: two daemons, foreign peers, link flaps, direct mode."""

import contextlib
import random
import subprocess

import pytest
from pyverbs import enums
from pyverbs.addr import GID, AHAttr, GlobalRoute
from pyverbs.cq import CQ
from pyverbs.device import Context
from pyverbs.mr import MR
from pyverbs.pd import PD
from pyverbs.qp import QP, QPAttr, QPCap, QPInitAttr
from pyverbs.wr import SGE, RecvWR, SendWR

from rdmareg import Address, Error, Pages, Remote
from tests.support import Status, pattern, public_out, run_as, wait_until
from tests.transfer.support import PATIENT, canaries, connect, fails, filled, only, pair, rejoin


def test_two_daemons_exchange_a_thousand_scattered_pages(rxe1, start_daemon):
    count, page = 1000, 4096
    size = 2 * count * page
    out, into = (random.Random(seed).sample(range(0, size, page), count) for seed in (1, 2))
    daemons = [start_daemon(devices=[name]) for name in ("rxe0", rxe1)]
    with connect(daemons[0]) as sender, connect(daemons[1]) as receiver:
        a, b = pair(sender, receiver)
        assert (str(a.address.ip), str(b.address.ip)) == ("192.0.2.1", "192.0.2.2")
        source, target = filled(sender, size), canaries(receiver, size, "w")
        expected = only(size, *((j, source.memory[i:i + page]) for i, j in zip(out, into)))
        memory, arrival = target.memory, b.receive_notice()

        pages = Pages(source, Remote.parse(bytes(target.remote())), out, into, page)
        transfer = a.write_pages(pages, notice=b"request 7")
        notice = arrival.wait().notice
        assert bytes(memory) == expected
        assert notice == b"request 7" and transfer.wait().length == count * page


class PyverbsPeer:
    """rdma-core's own binding. It is told only an IP address and a QP number, and fixes the PSN."""

    PSN = 0x111
    ACCESS = (enums.IBV_ACCESS_LOCAL_WRITE | enums.IBV_ACCESS_REMOTE_WRITE
              | enums.IBV_ACCESS_REMOTE_READ)

    def __init__(self, context, ip, qp_number):
        self.pd, self.cq = PD(context), CQ(context, 16)
        self.mr = MR(self.pd, 4096, self.ACCESS)
        self.qp = QP(self.pd, QPInitAttr(enums.IBV_QPT_RC, scq=self.cq, rcq=self.cq, cap=QPCap()))
        gid = GID(Address.from_ip(ip, 0).gid.exploded)
        attributes = QPAttr(port_num=1)
        attributes.ah_attr = AHAttr(is_global=1, gr=GlobalRoute(dgid=gid, sgid_index=1))
        attributes.dest_qp_num = qp_number
        attributes.rq_psn = attributes.sq_psn = self.PSN
        attributes.path_mtu = enums.IBV_MTU_1024
        attributes.qp_access_flags = self.ACCESS
        attributes.max_rd_atomic = attributes.max_dest_rd_atomic = 1
        attributes.timeout, attributes.retry_cnt, attributes.rnr_retry = 20, 7, 6
        self.qp.to_rts(attributes)

    def piece(self, offset, length):
        return {"num_sge": 1, "sg": [SGE(self.mr.buf + offset, length, self.mr.lkey)]}

    def post(self, opcode, offset, length, lease=None, at=0):
        request = SendWR(opcode=opcode, **self.piece(offset, length))
        if lease:
            request.set_wr_rdma(lease.rkey, lease.address + at)
        self.qp.post_send(request)
        self.completion()

    def completion(self):
        (done,) = wait_until(lambda: self.cq.poll(1)[1])
        assert done.status == enums.IBV_WC_SUCCESS
        return done


def test_pyverbs_exchanges_writes_reads_and_sends(daemon):
    with connect(daemon) as client, Context(name="rxe0") as context:
        endpoint = client.endpoint("rdma0", psn=PyverbsPeer.PSN, **PATIENT)
        peer = PyverbsPeer(context, endpoint.address.ip, endpoint.address.qp_number)
        endpoint.connect(Address.from_ip("192.0.2.1", peer.qp.qp_num, PyverbsPeer.PSN, mtu=1024))
        theirs, ours = pattern(4096, 1), pattern(4096, 2)
        peer.mr.write(theirs, 4096)
        remote = Remote.from_segments([(peer.mr.buf, 4096, peer.mr.rkey)], "rw")
        source, target = filled(client, 4096, 2, "r"), canaries(client, 4096, "w")

        peer.post(enums.IBV_WR_RDMA_WRITE, 0, 1500, target, 10)
        endpoint.read((target, 2000, 100), remote, 1500).wait()
        receive = endpoint.receive((target, 3000, 1000))
        peer.post(enums.IBV_WR_SEND, 1600, 50)
        assert receive.wait().length == 50
        assert target.memory == only(
            4096, (10, theirs[:1500]), (2000, theirs[1500:1600]), (3000, theirs[1600:1650]))

        endpoint.write((source, 0, 1500), remote).wait()
        peer.post(enums.IBV_WR_RDMA_READ, 1500, 100, source, 1500)
        peer.qp.post_recv(RecvWR(**peer.piece(1600, 1000)))
        endpoint.send((source, 1600, 50)).wait()
        assert peer.completion().byte_len == 50
        assert peer.mr.read(4096, 0) == ours[:1650] + theirs[1650:]


def test_immediates_reach_a_plain_peer_in_network_order(client, peer):
    endpoint = peer.pair(client.endpoint(**PATIENT))
    peer.receive(0, 0)
    endpoint.send(None, immediate=0x01020304).wait()
    assert peer.received() == (Status.SUCCESS, 0, 0x01020304)
    receive = endpoint.receive(None)
    assert peer.send(b"", immediate=0x05060708) == Status.SUCCESS
    assert receive.wait().immediate == 0x05060708


def ip(command):
    subprocess.run(["ip", *command.split()], check=True)


def test_a_link_flap_gives_events_and_an_error_and_then_endpoints_connect_again(rxe1, start_daemon):
    with connect(start_daemon(devices=["rxe0", rxe1])) as client:
        a, b = (client.endpoint(name, ack_timeout_us=200_000) for name in ("rxe0", rxe1))
        rejoin(a, b)
        source = filled(client, 8, devices="rxe0")
        target = canaries(client, 16, "w", devices=rxe1)
        a.write(source, target.remote()).wait()
        events = []

        def await_event(kind):
            wait_until(lambda: events.extend(client.process_events()) or any(
                (event.kind, event.device) == (kind, rxe1) for event in events),
                lambda: f"{kind} among {events}")

        ip("link set rdma1 down")
        try:
            await_event("port_down")
            with fails("device", "down"):
                client.endpoint(rxe1)
            # As a network manager does. The kernel by itself keeps an IPv4 address and its GID.
            ip("address flush dev rdma1")
            await_event("endpoint_failed")
            with fails("peer", "did not answer"):
                a.write(source, target.remote(), 8).wait()
            assert "192.0.2.2 has gone" in b.query().failure.message
        finally:
            ip("address replace 192.0.2.2/24 dev rdma1")
            ip("link set rdma1 up")
        await_event("port_up")
        wait_until(lambda: all(device.health == "healthy" for device in client.devices()))
        wait_until(lambda: "192.0.2.2" in client.devices()[1].ports[0].addresses)

        def rejoined():  # For a moment, the kernel remembers that the neighbour did not answer.
            with contextlib.suppress(Error):
                rejoin(a, b)
                return True

        wait_until(rejoined)
        a.write(source, target.remote(), 8).wait()
        assert target.memory == 2 * pattern(8)


def test_a_short_link_flap_is_not_blamed_on_the_peer(rxe1, start_daemon):
    daemons = [start_daemon(devices=[name]) for name in ("rxe0", rxe1)]
    with connect(daemons[0]) as sender, connect(daemons[1]) as receiver:
        a, _b = pair(sender, receiver)
        source, target = filled(sender, 4 << 20), canaries(receiver, 4 << 20, "w")
        writes = [a.write(source, target.remote()) for _ in range(60)]
        ip("link set rdma1 down")
        try:
            wait_until(lambda: "port_down" in (event.kind for event in sender.process_events()))
        finally:
            ip("link set rdma1 up")
        try:
            writes[-1].wait()
        except Error:  # rxe gives up if the link goes while it is sending.
            failure = a.query().failure
            assert "lost its link" in failure.message or "did not answer" in failure.message
        else:
            assert target.memory == source.memory
        wait_until(lambda: "192.0.2.2" in receiver.devices()[0].ports[0].addresses)


def test_two_daemons_connect_again_one_sidedly_and_then_together(rxe1, start_daemon):
    daemons = [start_daemon(devices=[name]) for name in ("rxe0", rxe1)]
    with connect(daemons[0]) as sender, connect(daemons[1]) as receiver:
        a, b = pair(sender, receiver)
        size = 1 << 20
        target = canaries(receiver, size, "w")
        for seed, again in enumerate([[], [(a, b)], [(b, a), (a, b)], [(a, b), (b, a)]]):
            for one, other in again:
                one.connect(other.address)
            a.write(filled(sender, size, seed), target.remote()).wait()
            assert target.memory == pattern(size, seed)


def test_a_plain_peer_loses_nothing_when_only_we_connect_again(client, peer):
    endpoint, ours = client.endpoint(**PATIENT), peer.open()
    theirs = endpoint.address
    peer.connect(theirs.gid, theirs.qp_number, theirs.psn, theirs.mtu)
    for seed in (1, 2, 3):
        endpoint.connect(Address(ours.gid, ours.qpn, ours.psn, ours.mtu))
        peer.receive(0, 5000)
        endpoint.send(filled(client, 5000, seed)).wait()
        assert peer.received().length == 5000 and peer.memory[:5000] == pattern(5000, seed)


DIRECT = "[defaults]\ndirect = true"


def test_direct_mode_moves_bytes_as_an_ordinary_user(start_daemon):
    daemon = start_daemon(config=DIRECT)
    done = run_as(1000, public_out() / "test/examples/direct", memlock=1 << 24,
                  env={"RDMAREG_DIR": daemon.client_dir})
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout == "the daemon's region now holds: written from the heap\n"


def test_direct_mode_is_refused_unless_allowed(daemon):
    done = run_as(1000, public_out() / "test/examples/direct", memlock=1 << 24,
                  env={"RDMAREG_DIR": daemon.client_dir})
    assert done.returncode == 1 and "denied" in done.stderr and "direct" in done.stderr
    with connect(daemon) as client, fails("denied", "brokered"):
        client.verbs()


def test_a_direct_client_registers_in_place_and_has_no_endpoints(start_daemon, spawn):
    daemon = start_daemon(config=DIRECT)
    with connect(daemon, direct=True) as client:
        assert client.verbs() == client.verbs("rxe0")
        lease = client.register(bytearray(100), "rw")
        assert (lease.path, lease.address, lease.devices) == ("in_place", lease.pointer, ["rxe0"])
        assert daemon.status()["regions"] == 0
        with fails("unsupported", "own queue pairs"):
            client.endpoint()

    with pytest.raises(Exception, match="memlock") as caught:
        spawn(daemon, uid=1000).run("rdmareg.connect(direct=True).register(bytearray(1 << 20))")
    assert caught.value.reason == "exhausted"


def test_a_process_that_cannot_import_is_told_the_brokered_way(start_daemon, spawn):
    blind = spawn(start_daemon(config=DIRECT), uid=1000, nics=False)
    with pytest.raises(Exception, match="use an endpoint") as caught:
        blind.run("rdmareg.connect(direct=True).verbs()")
    assert caught.value.reason == "unsupported"
