"""./dev demo: the main job, narrated, with every claim checked."""

import contextlib
import ipaddress
import os
import sys
from pathlib import Path

from tests.support import OUT, Daemon, Peer, Process, Status, memfd, pattern, udmabuf

CANNOT_RUN_HERE = 3
SIZE = 1 << 20
RED, BLUE = 60001, 60002  # Two users, and so two tenants.
REGISTER = "lease = client.register_fd(fd, 0, size, access='rw'); lease.address, lease.rkey"


def step(text):
    print(f"\n{text}", flush=True)


def check(holds, claim):
    print(f"  {'ok' if holds else 'FAILED':6} {claim}", flush=True)
    if not holds:
        sys.exit(1)


def leave(why):
    print(f"The demo cannot use this host's NICs: {why}.", file=sys.stderr)
    sys.exit(CANNOT_RUN_HERE)


class Stage:
    """A daemon, and the processes around it."""

    def __init__(self, stack, devices):
        self.stack = stack
        self.daemon = stack.enter_context(Daemon(devices=devices))

    def client(self, uid):
        process = self.stack.enter_context(
            Process(uid, nics=uid is None, env={"RDMAREG_DIR": self.daemon.client_dir}))
        process.run("client = rdmareg.connect()")
        return process

    def check_status(self, **expected):
        totals = self.daemon.totals()
        shown = ", ".join(f"{name} {value}" for name, value in totals.items())
        check(expected.items() <= totals.items(), f"rdmaregctl status: {shown}")

    def share(self, uid, fd, keys):
        step("A second process of that tenant registers the same buffer.")
        second = self.client(uid)
        check(register(second, fd) == keys, "it gets the same address and key")
        self.check_status(regions=1, leases=2, bytes=SIZE)
        return second

    def kill(self, *clients):
        for client in clients:
            client.kill()
        with contextlib.suppress(AssertionError):
            self.daemon.wait_for(clients=0, regions=0, leases=0, bytes=0)
        self.check_status(clients=0, regions=0, leases=0, bytes=0)


def register(process, fd):
    return process.run(REGISTER, fd=process.send_fd(fd), size=SIZE)


def peer_beside(process):
    """A plain verbs peer on the port and GID that the daemon chooses for endpoints."""
    device, gid = process.run("endpoint = client.endpoint(); endpoint.device, endpoint.address.gid")
    for entry in Path("/sys/class/infiniband", device).glob("ports/*/gids/*"):
        port = entry.parents[1]
        if ipaddress.IPv6Address(entry.read_text().strip()) == gid and (
                "InfiniBand" in (port / "link_layer").read_text()
                or "v2" in (port / "gid_attrs/types" / entry.name).read_text()):
            return Peer(device, int(port.name), int(entry.name))
    return leave(f"{device} has no RoCEv2 or InfiniBand address")


def on_a_nic(stack):
    if not os.path.exists("/dev/udmabuf"):
        leave("there is no /dev/udmabuf to make a dma-buf with")
    step("The daemon starts and opens the NICs.")
    stage = Stage(stack, devices=())
    first = stage.client(RED)
    device, dmabuf = first.run("device = client.devices()[0]; device.name, device.dmabuf")
    if not dmabuf:
        leave(f"{device} cannot register a dma-buf")
    stage.check_status(regions=0)

    step("An unprivileged client registers a udmabuf of 1 MiB.")
    uid, memlock, nodes = first.run("""
        import resource
        os.getuid(), resource.getrlimit(resource.RLIMIT_MEMLOCK), os.listdir("/dev/infiniband")""")
    check(uid != 0 and memlock == (0, 0) and not nodes,
          f"it is uid {uid}, with memlock 0 and nothing in /dev/infiniband")
    fd, memory = udmabuf(SIZE)
    keys = register(first, fd)
    check(first.run("lease.path") == "dmabuf",
          f"{device} has the dma-buf at address {keys[0]:#x}, with rkey {keys[1]:#x}")
    second = stage.share(RED, fd, keys)

    step("A peer that uses plain libibverbs connects to the tenant's endpoint, writes and reads.")
    peer = stack.enter_context(peer_beside(first))
    patterns = (pattern(SIZE, seed) for seed in range(100))

    def check_write(keys, memory, claim):
        data = next(patterns)
        check(peer.write(*keys, data) == Status.SUCCESS and memory[:] == data, claim)

    def check_refusal():
        before = memory[:]
        status = peer.write(*keys, next(patterns))
        check(status == Status.REMOTE_ACCESS_ERROR, f"a write with the key ends in {status.name}")
        check(memory[:] == before, "no byte of the buffer has changed")

    peer.pair_with(first)
    check_write(keys, memory, "the bytes that it wrote are in the client's buffer")
    check(peer.read(*keys, SIZE) == (Status.SUCCESS, memory[:]), "it reads the same bytes back")

    step("The peer tries that key through another tenant's endpoint.")
    stranger = stage.client(BLUE)
    other_fd, other_memory = udmabuf(SIZE)
    other_keys = register(stranger, other_fd)
    peer.pair_with(stranger)
    check_write(other_keys, other_memory, "the fresh connection works with that tenant's own key")
    check_refusal()

    step("The first tenant's two clients release their leases, one after the other.")
    peer.pair_with(first)
    first.run("lease.release()")
    check_write(keys, memory, "on a fresh connection, the key works while one lease is left")
    second.run("lease.release()")
    check_refusal()

    step("The clients get SIGKILL, one of them with memory still registered.")
    stage.check_status(regions=1, leases=1)
    stage.kill(first, second, stranger)
    return f"Every step passed, with real RDMA traffic on {device}."


def on_soft(stack):
    step("The daemon starts on its built-in soft device.")
    stage = Stage(stack, devices=["soft"])
    stage.check_status(regions=0)

    step("A client registers a sealed memfd of 1 MiB.")
    first, fd = stage.client(None), memfd(SIZE)
    keys = register(first, fd)
    check(first.run("lease.valid"), f"it has address {keys[0]:#x} and rkey {keys[1]:#x}")
    second = stage.share(None, fd, keys)

    step("They release their leases. The region ends with the last.")
    first.run("lease.release()")
    stage.check_status(regions=1, leases=1)
    second.run("lease.release()")
    stage.check_status(regions=0, leases=0, bytes=0)

    step("One registers again, and both get SIGKILL.")
    register(first, fd)
    stage.check_status(regions=1)
    stage.kill(first, second)
    return "Every step passed. No bytes crossed a wire: ./dev demo --vm shows that."


if __name__ == "__main__":
    sys.path.insert(0, str(OUT / "python"))
    with contextlib.ExitStack() as stack:
        verdict = on_soft(stack) if "--soft" in sys.argv else on_a_nic(stack)
    step(verdict)
