"""Calls the plugin's table as NCCL's proxy does. A Rank of support.py runs this in its process.

The declarations are made again here, so that a slip in the plugin's own shows.
"""

import ctypes
import fcntl
import mmap
import os
import random
import struct
import time
from ctypes import POINTER, byref, c_char_p, c_float, c_int, c_size_t, c_uint64, c_void_p

HOST, CUDA = 1, 2
WARNING = 2
CALLS = ("init devices get_properties listen connect accept reg_mr reg_mr_dma_buf dereg_mr isend "
         "irecv iflush test close_send close_recv close_listen").split()
# The plugin passes one string to the format.
Logger = ctypes.CFUNCTYPE(None, c_int, c_uint64, c_char_p, c_int, c_char_p, c_char_p)


def properties_type(version):
    def ints(names):
        return [(name, c_int) for name in names.split()]

    fields = [("name", c_char_p), ("pci_path", c_char_p), ("guid", c_uint64),
              *ints("pointers global_registrations" + " force_flush" * (version == 10)),
              *ints("speed port"), ("latency", c_float),
              *ints("max_comms max_receives offload offload_version")]
    if version == 10:
        fields += [*ints("merged first second third fourth"), ("max_p2p", c_size_t),
                   ("max_collective", c_size_t)]
    return type("Properties", (ctypes.Structure,), {"_fields_": fields})


class NcclError(Exception):
    """Its text is the result code and the latest warning, as ncclGetLastError gives it."""


class Memory:
    """Host memory as NCCL allocates it, or with on_gpu, memory that has to be exported.

    The CPU cannot touch the latter at `address`. The test looks at either through `bytes`.
    """

    def __init__(self, size, on_gpu=False):
        self.size, self.on_gpu = size, on_gpu
        if on_gpu:
            self.fd = os.memfd_create("gpu", os.MFD_ALLOW_SEALING)
            os.ftruncate(self.fd, size)
            fcntl.fcntl(self.fd, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK)
        self.bytes = mmap.mmap(self.fd if on_gpu else -1, size)
        self._seen = mmap.mmap(-1, size) if on_gpu else self.bytes
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self._seen))
        if on_gpu:
            assert ctypes.CDLL(None).mprotect(c_void_p(self.address), c_size_t(size), 0) == 0

    def export(self):
        """A new dma-buf in the guest. Elsewhere the memfd stands in for one."""
        if os.environ.get("RDMAREG_MACHINE") != "guest":
            return os.dup(self.fd)
        with open("/dev/udmabuf", "r+b", buffering=0) as device:
            create = bytearray(struct.pack("IIQQ", self.fd, 1, 0, self.size))
            return fcntl.ioctl(device, 0x40187542, create)


def until(attempt):
    """Repeats a call that says "try again". The test that runs this has the deadline."""
    while (result := attempt()) is None:
        time.sleep(0.0002)
    return result


class Net:
    """Each method is one call of the table, and gives None for "try again"."""

    def __init__(self, path, version):
        self.version, self.log = version, []
        self._size = c_size_t if version == 10 else c_int
        self._logger = Logger(lambda level, flags, file, line, form, text: self.log.append(
            (level, (form % text).decode())))
        table = (c_void_p * (1 + len(CALLS))).in_dll(ctypes.CDLL(path), f"ncclNetPlugin_v{version}")
        self.name = ctypes.string_at(table[0]).decode()
        self._table = dict(zip(CALLS, table[1:]))

    def _call(self, name, *arguments):
        arguments = [c_int(each) if isinstance(each, int) else each for each in arguments]
        kinds = [type(each) if isinstance(each, ctypes._SimpleCData) else c_void_p
                 for each in arguments]
        if result := ctypes.CFUNCTYPE(c_int, *kinds)(self._table[name])(*arguments):
            warnings = [text for level, text in self.log if level == WARNING]
            raise NcclError(f"{result}: {warnings[-1]}")

    def _new(self, *arguments):
        """Arguments that only version 10 has."""
        return arguments if self.version == 10 else ()

    def _give(self, name, *arguments, after=()):
        # NCCL sets a receive's request to 1 where it need not learn of the completion.
        result = c_void_p(1 if (name, self.version) == ("irecv", 10) else None)
        self._call(name, *arguments, byref(result), *after)
        return result if result.value else None

    def init(self):
        self._call("init", self._logger, *self._new(None))
        self._call("devices", byref(c_int()))

    def devices(self):
        count = c_int()
        self._call("devices", byref(count))
        found = [properties_type(self.version)() for _ in range(count.value)]
        for device, properties in enumerate(found):
            self._call("get_properties", device, byref(properties))
        return [{name: getattr(each, name) for name, _ in each._fields_} for each in found]

    def listen(self, device=0):
        handle = ctypes.create_string_buffer(128)
        return self._give("listen", device, handle), handle.raw

    def connect(self, handle, device=0, traffic_class=-1):
        return self._give("connect", device, *self._new(byref(c_int(traffic_class))),
                          ctypes.create_string_buffer(handle, 128), after=[byref(c_void_p())])

    def accept(self, listener):
        return self._give("accept", listener, after=[byref(c_void_p())])

    def register(self, comm, memory, offset=0, size=None):
        where = comm, c_void_p(memory.address + offset), c_size_t(size or memory.size - offset)
        if not memory.on_gpu:
            return self._give("reg_mr", *where, HOST)
        fd = memory.export()
        try:
            return self._give("reg_mr_dma_buf", *where, CUDA, c_uint64(offset), fd)
        finally:
            os.close(fd)

    def deregister(self, comm, region):
        self._call("dereg_mr", comm, region)

    def send(self, comm, region, address, size, tag=0):
        return self._give("isend", comm, c_void_p(address), self._size(size), tag, region,
                          *self._new(None))

    def receive(self, comm, region, *group):
        """Each of the group is (address, size, tag)."""
        count, (addresses, sizes, tags) = len(group), zip(*group)
        pointers = c_void_p * count
        return self._give("irecv", comm, count, pointers(*addresses), (self._size * count)(*sizes),
                          (c_int * count)(*tags), pointers(*[region] * count),
                          *self._new(pointers()))

    def flush(self, comm, region, address, size):
        return self._give("iflush", comm, 1, byref(c_void_p(address)), byref(c_int(size)),
                          byref(region))

    def test(self, request):
        """The sizes, once the request has ended."""
        done, sizes = c_int(), (c_int * 8)(*[-1] * 8)
        self._call("test", request, byref(done), ctypes.cast(sizes, POINTER(c_int)))
        return [size for size in sizes if size >= 0] if done else None

    def close(self, kind, comm):
        self._call(f"close_{kind}", comm)


class End:
    """One end of a connection, with one registered buffer."""

    def __init__(self, net, kind, comm, memory):
        self.net, self.kind, self.comm, self.memory = net, kind, comm, memory
        self.region = net.register(comm, memory)

    def send(self, offset, size, tag=0):
        return self.net.send(self.comm, self.region, self.memory.address + offset, size, tag)

    def receive(self, *group):
        """Each of the group is (offset, size) or (offset, size, tag)."""
        return self.net.receive(self.comm, self.region, *(
            (self.memory.address + offset, size, *(tag or [0])) for offset, size, *tag in group))

    def wait(self, request):
        return until(lambda: self.net.test(request))

    def run(self, start, items, depth):
        """Keeps up to `depth` requests in flight, and returns the sizes of each."""
        flying, results = [], []

        def step():
            started = len(flying) + len(results)
            if started < len(items) and len(flying) < depth and (request := start(*items[started])):
                flying.append(request)
            elif flying and (sizes := self.net.test(flying[0])) is not None:
                results.append(sizes)
                del flying[0]
            else:
                return None
            return True

        while len(results) < len(items):
            until(step)
        return results

    def fill(self, seed):
        self.memory.bytes[:] = random.Random(seed).randbytes(self.memory.size)

    def deregister(self):
        self.net.deregister(self.comm, self.region)

    def close(self):
        self.net.close(self.kind, self.comm)
