"""Buffers to register. Callers close the descriptors."""

import fcntl
import mmap
import os
import random
import struct

PAGE = mmap.PAGESIZE

_UDMABUF_CREATE = 0x40187542
_UDMABUF_FLAGS_CLOEXEC = 1
_F_SEAL_SHRINK = 2  # conda-forge's Python does not define it.


def pattern(size, seed=0):
    """Bytes that differ at every offset and for every seed, so that a misplaced copy shows."""
    return random.Random(seed).randbytes(size)


def memfd(size, contents=b"", seals=_F_SEAL_SHRINK):
    """A memfd that the daemon accepts, unless `seals` says otherwise."""
    fd = os.memfd_create("test", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
    os.ftruncate(fd, size)
    os.pwrite(fd, contents, 0)
    fcntl.fcntl(fd, fcntl.F_ADD_SEALS, seals)
    return fd


def udmabuf(size, contents=b""):
    """A real dma-buf of whole pages, and a mapping of its bytes. Needs /dev/udmabuf: the guest."""
    backing = memfd(size, contents)
    try:
        with open("/dev/udmabuf", "r+b", buffering=0) as device:
            request = bytearray(struct.pack("IIQQ", backing, _UDMABUF_FLAGS_CLOEXEC, 0, size))
            return fcntl.ioctl(device, _UDMABUF_CREATE, request), mmap.mmap(backing, size)
    finally:
        os.close(backing)
