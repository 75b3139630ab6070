"""Processes that drive the plugin, and what the tests do with them."""

import contextlib
import os
import re
import signal
from pathlib import Path

import pytest

from tests.support import RemoteError, pattern, public_out

PLUGIN = "lib/libnccl-net-rdmareg.so"
DRIVER = Path(__file__).with_name("driver.py").read_text()
MIB = 1 << 20

SYSTEM_ERROR, INVALID_USAGE, REMOTE_ERROR = 2, 5, 6
# A peer that does not answer is then given up within a second or two.
IMPATIENT = {"NCCL_IB_TIMEOUT": 15}

each_version = pytest.mark.parametrize("version", [8, 10])
each_memory = pytest.mark.parametrize("on_gpu", [False, True], ids=["staged", "dmabuf"])


def on_rxe_too(test):
    return pytest.mark.host(pytest.mark.guest(test))


def rxe_too(*values, **options):
    """One case of a test that also runs in the guest, which is too slow for all of them."""
    return pytest.param(*values, marks=[pytest.mark.host, pytest.mark.guest], **options)


def load(process, version, init=True):
    process.run(DRIVER)
    process.run("net = Net(path, version)", path=str(public_out() / PLUGIN), version=version)
    if init:
        process.run("net.init()")
    return process


def join(sender, receiver, size=MIB, on_gpu=False, **connect):
    """Makes a connection. Each process then has its side in `end`, the sender's with a pattern."""
    handle = receiver.run("listener, handle = net.listen(); handle")
    sender.run("comm = until(lambda: net.connect(handle, **connect))", handle=handle,
               connect=connect)
    receiver.run("comm = until(lambda: net.accept(listener)); net.close('listen', listener)")
    for process, kind in (sender, "send"), (receiver, "recv"):
        process.run("end = End(net, kind, comm, Memory(size, on_gpu))", kind=kind, size=size,
                    on_gpu=on_gpu)
    sender.run("end.fill(0)")


def contents(process):
    return process.run("end.memory.bytes[:]")


def check_transfer(sender, receiver, size=1000):
    receiver.run("end.memory.bytes[:size] = bytes(size); request = end.receive((0, size))",
                 size=size)
    assert sender.run("end.wait(until(lambda: end.send(0, size)))", size=size) == [size]
    assert receiver.run("end.wait(request)") == [size]
    assert contents(receiver)[:size] == pattern(len(contents(sender)))[:size]


@contextlib.contextmanager
def fails(code, text):
    """The plugin returns this code, and its last warning matches `text`."""
    with pytest.raises(RemoteError) as caught:
        yield
    assert caught.value.kind == "NcclError", caught.value
    assert re.match(f"{code}: NET/rdmareg: .*({text})", caught.value.message), caught.value.message


@contextlib.contextmanager
def stopped(*processes):
    pids = {process.pid for process in processes}
    for pid in pids:
        os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        for pid in pids:
            os.kill(pid, signal.SIGCONT)
