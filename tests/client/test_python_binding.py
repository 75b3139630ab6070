"""The compiled binding: its arguments, its type stubs, and leases that are collected."""

import ast
import gc
import math
import weakref

import numpy
import pytest

import rdmareg
from rdmareg import _native
from tests.client.helpers import refused, stopped
from tests.support import OUT, PAGE, pattern, wait_until
from tests.transfer.support import pair


def test_the_stubs_list_what_the_module_has():
    stubs = ast.parse((OUT / "python/rdmareg/_native.pyi").read_text()).body
    functions = {node.name: node for node in stubs if isinstance(node, ast.FunctionDef)}
    constants = {node.target.id for node in stubs if isinstance(node, ast.AnnAssign)}
    assert {*functions, *constants} == {name for name in dir(_native) if not name.startswith("_")}
    for name, stub in functions.items():
        with refused("invalid", f"expected {len(stub.args.posonlyargs)} values"):
            getattr(_native, name)(*[None] * 20)


BAD_CALLS = {
    "client.allocate(-1)": ("range", "length is -1"),
    "client.allocate(2**64 + 1)": ("range", "length is 18446744073709551617"),
    "client.allocate(1.5)": (TypeError, "length must be an integer"),
    "client.allocate(1, label=7)": (TypeError, "label must be a str"),
    "client.allocate(1, label='\\udcff')": ("invalid", "label .* not UTF-8"),
    "client.allocate(1, label=b'\\xff')": ("invalid", "label .* not UTF-8"),
    "client.allocate(1, devices=['a\\0'])": ("invalid", "NUL"),
    "client.allocate(1, devices=[None])": ("invalid", "None"),
    "client.allocate(1, colour=1)": (TypeError, "colour"),
    "client.register_fd(2**32 + 1, 0, 1)": ("descriptor", "4294967297"),
    "client.queue(2**32)": ("invalid", "entries"),
    "client.describe('\\udcff')": ("invalid", "not UTF-8"),
    "client.endpoint(near=a)": ("invalid", "expected an rdmareg.Lease, not a Endpoint"),
    "client.endpoint(label='\\udcff')": ("invalid", "not UTF-8"),
    "client.endpoint(mtu=2**32 + 1024)": ("invalid", "mtu"),
    "client.create('a\\0b', 1)": ("invalid", "NUL"),
    "client.create('a', 1, metadata='text')": ("invalid", "must be bytes"),
    "client.create('a', 1, ttl=math.nan)": ("invalid", "ttl is nan"),
    "client.open('a', wait='1')": ("invalid", "number of seconds"),
    "client.open('a', part=2**32)": ("range", "part"),
    "client.names('\\udcff')": ("invalid", "not UTF-8"),
    "rdmareg.connect(timeout=0)": ("invalid", "positive"),
    "rdmareg.connect(timeout='1')": ("invalid", "number of seconds"),
    "rdmareg.connect(keep_count=-1)": ("invalid", "keep_count"),
    "rdmareg.connect('a\\0b')": ("invalid", "NUL"),
    "rdmareg.release([lease, 1])": ("invalid", "not a int"),
    "rdmareg.gpu.info(2**32)": ("not_found", "GPU's number"),
    "a.queue.wait(-1)": ("invalid", "number of seconds"),
    "a.write(lease, lease)": ("invalid", "expected an rdmareg.Remote"),
    "a.write(lease, remote, tag=-1)": ("range", "tag"),
    "a.write(lease, remote, immediate=2**32)": ("range", "immediate"),
    "a.write(lease, remote, timeout=math.nan)": ("invalid", "number of seconds"),
    "a.write(lease, remote, stream=-1)": ("invalid", "stream is -1"),
    "a.write((lease, 2**64, 1), remote)": ("range", "offset"),
    "a.fetch_add((lease, 0, 8), remote, 0, -2**63 - 1)": ("range", "operand"),
    "a.write_pages(rdmareg.Pages(lease, remote, numpy.array([-1]), [0], 1))": ("invalid", "local"),
    "a.write_pages(rdmareg.Pages(lease, remote, [0], numpy.zeros(1), 1))": ("invalid", "remote"),
    "a.write_pages(rdmareg.Pages(lease, remote, [0], [0], [1, 1]))": ("invalid", "2 lengths"),
    "lease.sync('up')": ("invalid", "direction"),
    "lease.sync(ranges=[1, 2])": ("invalid", "list of .offset, length"),
    "lease.sync(ranges=[(0, -1)])": ("invalid", "length"),
    "lease.sync(pages=[0])": ("invalid", "needs a `length`"),
    "lease.sync(pages=[0, lease.length], length=1)": ("range", None),
}


def test_a_bad_argument_fails_that_call_alone(daemon, client):
    a, _b = pair(client)
    lease = client.allocate(PAGE, "rwa")
    remote = lease.remote()
    names = dict(client=client, a=a, lease=lease, remote=remote, math=math, numpy=numpy,
                 rdmareg=rdmareg)
    for call, (failure, words) in BAD_CALLS.items():
        print(call)
        with (refused if isinstance(failure, str) else pytest.raises)(failure, match=words):
            eval(call, names)
    assert a.queue.poll() == [] and a.write(lease, remote, timeout=math.inf).wait(1e30).ok
    lease.release()
    daemon.wait_for(leases=0)


@pytest.mark.parametrize("part", [
    {"ranges": [(100, 10), (300, 10), (0, 0)]},
    {"pages": numpy.array([100, 300]), "length": 10},
    {"pages": range(100, 400, 200), "length": [10, 10]},
], ids=["ranges", "pages", "lengths"])
def test_a_sync_of_some_parts_leaves_the_rest_alone(client, part):
    a, _b = pair(client)
    pool, source = bytearray(PAGE), client.allocate(PAGE)
    source.memory[:] = pattern(PAGE)
    lease = client.register(pool, "w", allow_staging=True)
    a.write(source, lease.remote()).wait()
    pool[:] = expected = bytearray(b"x" * PAGE)
    lease.sync("from_peer", ranges=[])
    lease.sync("from_peer", **part)
    for start in (100, 300):
        expected[start:start + 10] = pattern(PAGE)[start:start + 10]
    assert pool == expected


class Buffer(numpy.ndarray):
    """An array that can have attributes."""


def test_a_dropped_lease_keeps_its_object_until_the_daemon_has_let_go(daemon, client):
    block = client.allocate(PAGE)
    array = numpy.frombuffer(block.memory, "u1")
    lease, alive = client.register(array, "w", exclusive=True), weakref.ref(array)
    with stopped(daemon):
        del array, lease
        assert client.epoch and alive() is not None
    wait_until(lambda: alive() is None, "the object to go, with no further call")
    assert daemon.totals()["leases"] == 1


def test_an_object_that_refers_to_its_own_lease_is_collected(daemon, client):
    array = numpy.zeros(PAGE, "u1").view(Buffer)
    array.lease = client.register(array)
    del array
    gc.collect()
    daemon.wait_for(leases=0)
    wait_until(lambda: gc.collect() is None or
               not any(isinstance(each, Buffer) for each in gc.get_objects()))


def test_a_program_exits_cleanly_while_its_daemon_threads_wait(daemon, spawn):
    process = spawn(daemon)
    assert process.run("""
        import subprocess, sys
        done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
        done.returncode, done.stderr
    """, program="""if True:
        import contextlib, threading, rdmareg
        client = rdmareg.connect()
        lease, queue, running = client.allocate(8), client.queue(), threading.Barrier(3)
        def repeat(call):
            running.wait()
            while True:
                with contextlib.suppress(rdmareg.Error):
                    call()
        for call in (lease.check, queue.wait):
            threading.Thread(target=repeat, args=[call], daemon=True).start()
        running.wait()
        client.register(lease.memory, "w")
    """) == (0, "")
