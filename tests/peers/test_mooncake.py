"""Mooncake's interface, called as SGLang and vLLM call it."""

import concurrent.futures
import gc
import subprocess
import sys

import numpy
import pytest
from rdmareg.mooncake import TransferEngine, TransferNotify, TransferOpcode

from tests.peers.support import KIB, MIB, SECRET
from tests.support import DEADLINE, OUT, pattern, wait_until


def array_of(data):
    return numpy.frombuffer(data, numpy.uint8).copy()


def address(array):
    return array.ctypes.data


@pytest.fixture
def start(monkeypatch, tmp_path):
    (tmp_path / "secret").write_bytes(SECRET)
    monkeypatch.setenv("RDMAREG_SECRET_FILE", str(tmp_path / "secret"))
    engines = []

    def start(daemon, host="127.0.0.1"):
        monkeypatch.setenv("RDMAREG_DIR", str(daemon.client_dir))
        engines.append(engine := TransferEngine())
        assert engine.initialize(host, "P2PHANDSHAKE", "rdma", "") == 0
        return engine, f"127.0.0.1:{engine.get_rpc_port()}"

    yield start
    for engine in engines:
        engine._session[0].close()
    gc.collect()


@pytest.fixture
def engines(start, daemons, kind):
    return start(daemons[0], "127.0.0.1:12345")[0], *start(daemons[kind == "tcp"])


def test_threads_write_blocks_into_plain_arrays(engines):
    prefill, decode, session = engines
    block, count = 16 * KIB, 64
    sources = [array_of(pattern(block * count, seed)) for seed in range(3)]
    pools = [numpy.zeros(2 * block * count, numpy.uint8) for _ in sources]
    for engine, arrays in (prefill, sources), (decode, pools):
        assert engine.batch_register_memory(list(map(address, arrays)), list(map(len, arrays))) == 0

    def send(index):
        pools[0][(2 * index + 1) * block] = 7  # The engine's own data, in a neighbouring block.
        assert prefill.batch_transfer_sync_write(
            session, [address(source) + index * block for source in sources],
            [address(pool) + 2 * index * block for pool in pools], [block] * len(pools)) == 0
        for source, pool in zip(sources, pools):
            assert bytes(pool[2 * index * block:][:block]) == bytes(source[index * block:][:block])

    with concurrent.futures.ThreadPoolExecutor(8) as executor:
        list(executor.map(send, range(count)))
    assert list(pools[0][block::2 * block]) == [7] * count


def test_reads_and_asynchronous_calls(engines):
    one, other, session = engines
    ours, theirs = numpy.zeros(MIB, numpy.uint8), numpy.zeros(MIB, numpy.uint8)
    assert one.register_memory(address(ours), MIB) == 0
    assert other.register_memory(address(theirs), MIB) == 0
    lists = session, [address(ours)], [address(theirs)], [MIB]

    theirs[:] = array_of(pattern(MIB, 1))
    assert one.transfer_sync_read(session, address(ours), address(theirs), MIB) == 0
    assert bytes(ours) == pattern(MIB, 1)
    theirs[:] = array_of(pattern(MIB, 2))
    assert one.get_batch_transfer_status([one.batch_transfer_async_read(*lists)]) == 0
    assert bytes(ours) == pattern(MIB, 2)
    ours[:] = 3
    batch = one.transfer_submit_write(session, address(ours), address(theirs), MIB)
    assert wait_until(lambda: one.transfer_check_status(batch)) == 1
    assert set(theirs) == {3}
    assert one.transfer_check_status(batch) == -1
    assert one.batch_transfer_sync(*lists, TransferOpcode.Write, TransferNotify("a", "b")) == 0
    assert other.get_notifies() == [TransferNotify("a", "b")]


def test_managed_buffers(engines):
    one, other, session = engines
    ours, theirs = one.allocate_managed_buffer(100), other.allocate_managed_buffer(100)
    assert one.write_bytes_to_buffer(ours, b"hello", 5) == 0
    assert one.get_first_buffer_address(session) == theirs
    assert one.transfer_sync_write(session, ours, theirs, 5) == 0
    assert other.read_bytes_from_buffer(theirs, 6) == b"hello\0"
    assert other.free_managed_buffer(theirs, 100) == 0
    assert one.transfer_sync_write(session, ours, theirs, 5) == -1


def test_failures_have_mooncakes_codes(engines, caplog):
    one, other, session = engines
    ours, theirs = array_of(pattern(100)), numpy.zeros(200, numpy.uint8)
    assert one.register_memory(address(ours), 0) == -1
    assert one.register_memory(address(ours), 100) == 0
    assert other.register_memory(address(theirs), 100) == 0
    assert one.register_memory(address(ours) + 50, 10) == -7
    assert one.unregister_memory(address(ours) + 50) == -3
    assert one.transfer_sync_write(session, address(ours), address(theirs) + 1, 100) == -1
    assert "not within a buffer" in caplog.text
    assert one.batch_transfer_sync_write(session, [address(ours)], [], [1]) == -1
    assert one.batch_transfer_async_write(session, [8], [address(theirs)], [1]) == 0
    assert not theirs.any()

    # The same address, registered anew.
    for _ in range(2):
        assert one.transfer_sync_write(session, address(ours), address(theirs), 100) == 0
        assert bytes(theirs[:100]) == pattern(100)
        theirs[:] = 0
        assert other.unregister_memory(address(theirs)) == 0
        assert other.register_memory(address(theirs), 100) == 0

    assert one.send_probe(session) == 0
    other._session[0].close()
    assert one.send_probe(session) == -1
    assert one.transfer_sync_write(session, address(ours), address(theirs), 100) == -1


def test_what_it_cannot_be_initialized_with(daemons, monkeypatch, caplog):
    monkeypatch.setenv("RDMAREG_DIR", str(daemons[0].client_dir))
    monkeypatch.delenv("RDMAREG_SECRET_FILE", raising=False)
    assert TransferEngine().initialize("127.0.0.1", "etcd://127.0.0.1:2379", "rdma", "") == -1
    assert TransferEngine().initialize("0.0.0.0", "P2PHANDSHAKE", "rdma", "") == -1
    assert "P2PHANDSHAKE" in caplog.text and "RDMAREG_SECRET_FILE" in caplog.text


def test_the_folder_makes_the_engines_import_find_it():
    program = "from mooncake.engine import TransferEngine; print(TransferEngine.__module__)"
    script = 'env $("$0" -m rdmareg mooncake-env) "$0" -c "$1"'
    done = subprocess.run(["env", f"PYTHONPATH={OUT / 'python'}", "sh", "-c", script,
                           sys.executable, program], capture_output=True, text=True,
                          timeout=DEADLINE)
    assert done.stdout == "rdmareg.mooncake\n", done.stderr
