"""`load` reads a checkpoint once, into bounded memory, and never serves an outdated one."""

import hashlib
import os
import shutil
import signal

import numpy as np
import pytest

import rdmareg
from tests.names.checkpoints import file_with, save
from tests.names.helpers import MIB, listed, put, refused, stand_in
from tests.support import pattern, wait_until

no_real_gpu = pytest.mark.skipif(
    os.path.exists("/dev/nvidiactl") or os.path.exists("/dev/kfd"),
    reason="this host has a real GPU, whose driver would compete with the stand-in")

# A load that stops at its first report of progress, until its process gets SIGUSR1.
PAUSED_LOAD = """
    import signal
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
    pause = lambda done, total: done or signal.sigwait([signal.SIGUSR1])
    state = rdmareg.connect().load("model", path, progress=pause)
    state.info.version"""
LOAD = """
    reports = []
    state = client.load("model", path, progress=lambda *report: reports.append(report))
    state.info.version, bytes(state["w"]), bool(reports)"""


def huge(path, size):
    header = file_with({"w": {"dtype": "U8", "shape": [size], "data_offsets": [0, size]}})
    path.write_bytes(header)
    os.truncate(path, len(header) + size)
    return path


def test_only_a_changed_file_is_read_again(client, tmp_path):
    path, reports = save(tmp_path / "file", w=b"old"), []

    def load(path):
        reports.clear()
        return client.load("model", path, progress=lambda *report: reports.append(report))

    first = load(path)
    assert reports == [(0, 3), (3, 3)]
    (link := tmp_path / "elsewhere").symlink_to(path)
    assert load(link).info.version == first.info.version and not reports

    times = path.stat()
    save(path, w=b"new")
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))  # As `cp -p` and rsync do.
    assert (bytes(load(path)["w"]), bytes(first["w"])) == (b"new", b"old")
    shutil.copy2(save(tmp_path / "other", w=b"two"), tmp_path / "copy")
    assert bytes(load(tmp_path / "copy")["w"]) == bytes(client.attach("model")["w"]) == b"two"


def test_a_name_that_holds_something_else_is_replaced_only_on_request(client, tmp_path):
    path = save(tmp_path / "file", w=b"file")
    put(client, "plain", b"bytes")
    client.publish("trained", {"w": np.ones(3)})
    for name in ("plain", "trained"):
        with refused("exists", "ask to replace it"):
            client.load(name, path)
        assert bytes(client.load(name, path, replace=True)["w"]) == b"file"


def test_an_update_that_comes_during_a_load_is_not_lost(client, tmp_path):
    client.load("model", save(tmp_path / "old", w=b"old!"))
    trainer = client.attach("model", writable=True, framework="bytes")

    def train(*_):
        with trainer.updating():
            trainer["w"][:] = b"mine"

    with refused("exists", "has been updated"):
        client.load("model", save(tmp_path / "new", w=b"new!"), progress=train)
    assert bytes(client.attach("model")["w"]) == b"mine"


def test_published_weights_are_not_removed_to_make_room(start_daemon, tmp_path):
    daemon = start_daemon('[defaults]\nlimits.bytes = "3MiB"')
    with rdmareg.connect(str(daemon.client_dir)) as client:
        client.publish("model", {"w": np.ones(2 << 20, np.uint8)}).release()
        wait_until(lambda: client.names()[0].expires_in is not None)
        with refused("quota"):
            client.load("model", save(tmp_path / "file", w=bytes(4 << 20)), replace=True)
        assert client.attach("model")["w"].all()
        client.remove("model")


def test_an_update_is_neither_served_as_the_file_nor_lost_unless_it_failed(client, tmp_path):
    path = save(tmp_path / "file", w=b"file")
    client.load("model", path)
    writer = client.attach("model", writable=True)
    with writer.updating():
        writer["w"][:] = 1
        with refused("exists", "updated since"):
            client.load("model", path)
    with refused("exists", "updated since"):
        client.load("model", path)
    with pytest.raises(ZeroDivisionError), writer.updating():
        1 / 0
    assert bytes(client.load("model", path)["w"]) == b"file"


@pytest.mark.parametrize("loader_dies", [False, True])
def test_one_process_loads_and_the_rest_wait(daemon, client, spawn, tmp_path, loader_dies):
    path = save(tmp_path / "file", w=b"weights")
    loader, *others = (spawn(daemon) for _ in range(3))
    loader.start(PAUSED_LOAD, path=path)
    wait_until(lambda: "model" in listed(daemon))
    with refused("timeout", "still writing model"):
        client.load("model", path, wait=0)
    for other in others:
        other.run("client = rdmareg.connect()")
        other.start(LOAD, path=path)
    loader.kill() if loader_dies else os.kill(loader.pid, signal.SIGUSR1)
    versions, data, read = zip(*(other.result() for other in others))
    assert len({*versions, *([] if loader_dies else [loader.result()])}) == 1
    assert data == (b"weights",) * 2 and sum(read) == loader_dies
    assert list(listed(daemon)) == ["model"]


def test_a_load_that_fails_half_way_keeps_the_old_version(daemon, client, tmp_path):
    old = client.load("model", save(tmp_path / "old", w=b"old")).info.version
    path = tmp_path / "new"

    def interrupt():
        raise KeyboardInterrupt

    for mishap, expected in [(lambda: os.truncate(path, 100), refused("stale", "new' changed")),
                             (lambda: save(path, w=b"?" * 999), refused("stale", "new' changed")),
                             (interrupt, pytest.raises(KeyboardInterrupt))]:
        save(path, w=pattern(999))
        with expected:
            client.load("model", path, progress=lambda done, total: done or mishap())
        assert len(daemon.json("names")["names"]) == 1
        assert client.attach("model").info.version == old


def test_an_outdated_version_makes_room_only_if_nobody_uses_it(start_daemon, tmp_path):
    daemon = start_daemon('[defaults]\nlimits.bytes = "3MiB"\n')
    with rdmareg.connect(daemon.client_dir) as client:
        old = client.load("model", save(tmp_path / "old", w=b"1" * 2 * MIB))
        path = save(tmp_path / "new", w=b"2" * 2 * MIB)
        with refused("quota"):
            client.load("model", path)
        assert client.names()[0].version == old.info.version
        old.release()
        assert client.load("model", path)["w"][-1] == ord("2")


@no_real_gpu
@pytest.mark.parametrize("vendor", ["cuda", "hip"])
def test_a_gpu_gets_each_byte_once_through_bounded_host_memory(daemon, spawn, tmp_path, vendor):
    sizes = [5, 3 * MIB + 1, 0, MIB - 256, 256, 700_001, 4 * MIB]
    tensors = {f"t{n}": np.random.default_rng(n).bytes(size) for n, size in enumerate(sizes)}
    worker = spawn(daemon, stand_in(vendor))
    digests, peak, counts = worker.run("""
        import ctypes, hashlib
        from rdmareg._names import file_copy
        file_copy.WINDOW_BYTES = 1 << 18
        client, library, used = rdmareg.connect(), ctypes.CDLL(library), []
        calls, counts = (b"Create", b"Allocate", b"bytes copied"), []

        def look(*_):
            used.append(client.quota()["host_bytes"].used)
            counts[:] = map(library.standin_count, calls)

        state = client.load("model", path, to=1, framework="bytes", progress=look)

        def digest(memory):
            rdmareg.gpu.copy(landing := bytearray(len(memory)), memory)
            return hashlib.sha256(landing).digest()

        {key: digest(value) for key, value in state.items()}, max(used) - used[0], counts
        """, path=save(tmp_path / "file", **tensors),
        library={"cuda": "libcuda.so.1", "hip": "libamdhip64.so.6"}[vendor])
    assert digests == {key: hashlib.sha256(data).digest() for key, data in tensors.items()}
    assert peak == 8 << 18
    assert counts[:2] == [1, 0] and 0 <= counts[2] - sum(sizes) < 256 * len(sizes)

    places = worker.run("""
        [client.load("model", path, to=to).info for to in ("cuda:1", 1, 0, "host")]""")
    uuids = worker.run("[rdmareg.gpu.info(n).uuid for n in (1, 1, 0)]")
    assert [info.parts[0].gpu for info in places] == [*uuids, None]
    assert len({info.version for info in places}) == 3


@no_real_gpu
def test_running_out_of_memory_gives_the_sizes_and_a_remedy(start_daemon, spawn, tmp_path):
    limits = 'limits = {bytes = "64TiB", host_bytes = "64TiB"}\n'
    daemon = start_daemon(f"[host]\n{limits}[defaults]\n{limits}")
    worker = spawn(daemon, stand_in("cuda"))
    worker.run("client = rdmareg.connect(); taken = rdmareg.gpu.allocate(768 << 20)")
    with refused("exhausted", "GPU 0 .* needs 2.0 GiB, and 256.0 MiB is free; remove names"):
        worker.run("client.load('model', path, to=0)", path=huge(tmp_path / "gpu", 2 << 30))
    with refused("exhausted", "needs 1.5 GiB.* second copy.* `load`"):
        worker.run("import numpy; client.publish('model', {'w': numpy.empty(3 << 29, 'u1')}, to=0)")
    with refused("exhausted", r"this host .* needs 8192.0 GiB, and [\d.]+ .iB is free; remove"):
        worker.run("client.load('model', path)", path=huge(tmp_path / "host", 8 << 40))
    assert not listed(daemon)


def test_no_framework_is_needed(daemon, spawn, tmp_path):
    assert spawn(daemon).run("""
        import sys
        sys.modules.update(numpy=None, torch=None)
        view = rdmareg.connect().load("model", path)["w"]
        view.tobytes(), view.readonly""", path=save(tmp_path / "file", w=b"raw")) == (b"raw", True)
