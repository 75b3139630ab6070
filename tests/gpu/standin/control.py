"""What a program does with its GPU besides using rdmareg, on a stand-in library: see machine.h."""

import ctypes
import os
import subprocess
from ctypes import byref, c_int, c_uint64, c_void_p

from tests.support import OUT

CHUNK = 2 << 20
OUT_OF_MEMORY = 2

_LIBRARIES = {"cuda": ["libnvidia-ml.so.1", "libcuda.so.1"], "hip": ["libamdhip64.so.6"]}


class StandIn:
    def __init__(self, vendor):
        self.vendor = vendor

    def load(self, **settings):
        """Loads the library and does not initialise it. Settings are those of machine.h."""
        os.environ.update({f"STANDIN_{name.upper()}": str(v) for name, v in settings.items()})
        for name in _LIBRARIES[self.vendor]:
            self.library = ctypes.CDLL(OUT / "test" / self.vendor / name)

    def start(self, daemon, **settings):
        """Loads and initialises the library, and returns a client."""
        import rdmareg

        self.load(**settings)
        self._call("cuInit", "hipInit", 0)
        return rdmareg.connect(daemon.client_dir)

    def use(self, ordinal):
        """Makes a GPU the current one."""
        if self.vendor == "hip":
            assert self.library.hipSetDevice(ordinal) == 0
            return
        context = c_void_p()
        assert self.library.cuDevicePrimaryCtxRetain(byref(context), ordinal) == 0
        assert self.library.cuCtxPushCurrent_v2(context) == 0

    def current(self):
        return self.library.standin_current_gpu()

    def malloc(self, size, contents=b""):
        if self.current() < 0:
            self.use(0)
        address = c_uint64()
        self._call("cuMemAlloc_v2", "hipMalloc", byref(address), c_uint64(size))
        return self._memory(address.value, size, contents)

    def free(self, memory):
        self._call("cuMemFree_v2", "hipFree", c_uint64(memory.pointer))

    def managed(self, size, contents=b""):
        self.use(0)
        self.library.standin_allocate_managed.restype = c_uint64
        return self._memory(self.library.standin_allocate_managed(c_uint64(size)), size, contents)

    def pooled(self, size, contents=b""):
        self.library.standin_allocate_pooled.restype = c_uint64
        return self._memory(self.library.standin_allocate_pooled(c_uint64(size)), size, contents)

    def opened_by_handle(self, memory):
        """Maps `memory` again, by an IPC handle that seems to be another process's."""
        class Handle(ctypes.Structure):
            _fields_ = [("pid", c_int), ("rest", ctypes.c_byte * 60)]

        handle, address = Handle(), c_uint64()
        self._call("cuIpcGetMemHandle", "hipIpcGetMemHandle", byref(handle),
                   c_uint64(memory.pointer))
        with subprocess.Popen("cat", stdin=subprocess.PIPE,
                              pass_fds=[c_int.from_buffer(handle, 4).value]) as owner:
            handle.pid = owner.pid
            self._call("cuIpcOpenMemHandle_v2", "hipIpcOpenMemHandle", byref(address), handle, 1)
        return self._memory(address.value, len(memory), b"")

    def pin(self, buffer):
        self.use(0)
        address = ctypes.addressof(ctypes.c_char.from_buffer(buffer))
        self._call("cuMemHostRegister_v2", "hipHostRegister", c_uint64(address),
                   c_uint64(len(buffer)), 0)

    def reserve(self, chunks, mapped):
        """A VMM reservation, with memory behind the chunks whose numbers are in `mapped`."""
        address, zero = c_uint64(), c_uint64()
        self._call("cuMemAddressReserve", "hipMemAddressReserve", byref(address),
                   c_uint64(chunks * CHUNK), zero, zero, zero)
        memory = self._memory(address.value, chunks * CHUNK, b"")
        for chunk in mapped:
            self.map(memory, chunk)
        return memory

    def map(self, reservation, chunk):
        address, size = c_uint64(reservation.pointer + chunk * CHUNK), c_uint64(CHUNK)
        physical, zero = c_uint64(), c_uint64()
        on_gpu_0, read_write = (c_int * 8)(1, 1, 1, 0), (c_int * 3)(1, 0, 3)
        self._call("cuMemCreate", "hipMemCreate", byref(physical), size, on_gpu_0, zero)
        self._call("cuMemMap", "hipMemMap", address, size, zero, physical, zero)
        self._call("cuMemRelease", "hipMemRelease", physical)
        self._call("cuMemSetAccess", "hipMemSetAccess", address, size, read_write, c_uint64(1))

    def unmap(self, reservation, chunk):
        self._call("cuMemUnmap", "hipMemUnmap", c_uint64(reservation.pointer + chunk * CHUNK),
                   c_uint64(CHUNK))

    def read(self, memory):
        """The bytes as they are now, whatever is queued on streams."""
        out = ctypes.create_string_buffer(len(memory))
        self.library.standin_move(out, c_uint64(memory.pointer), c_uint64(len(memory)))
        return out.raw

    def write(self, memory, data):
        self.library.standin_move(c_uint64(memory.pointer), data, c_uint64(len(data)))

    def launch_fill(self, memory, value, stream=None):
        """Queues a kernel, which runs only once something waits for it."""
        self.library.standin_launch_fill(c_uint64(memory.pointer), c_uint64(len(memory)), value,
                                         c_void_p(stream and stream.handle))

    def count(self, call):
        self.library.standin_count.restype = c_uint64
        return self.library.standin_count(call.encode())

    def fail(self, call, code):
        self.library.standin_fail(call.encode(), code)

    def stall(self, stalled=True, after=0):
        """Stops all streams, once `after` more pieces of work have run."""
        self.library.standin_stall(after if stalled else -1)

    def _memory(self, address, size, contents):
        import rdmareg

        memory = rdmareg.gpu.Memory(address, size)
        self.write(memory, contents)
        return memory

    def _call(self, cuda, hip, *arguments):
        name = cuda if self.vendor == "cuda" else hip
        assert self.library[name](*arguments) == 0, name
