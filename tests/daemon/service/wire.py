"""A client made of stock grpcio and a socket, following docs/protocol.md and none of our code."""

import atexit
import mmap
import os
import shutil
import socket
import struct
import subprocess
import sys
import tempfile

import grpc
from google.protobuf import symbol_database

from tests.support import DEADLINE, ROOT

HELLO, WELCOME, REFUSAL, DESCRIPTORS, CREDIT, NOTIFY, RELEASE = range(1, 8)
RELEASE_FRAMES = 2
LOCAL_WRITE, WRITE, READ, ATOMIC = 1, 2, 4, 8


def _generate_stubs():
    folder = tempfile.mkdtemp()
    atexit.register(shutil.rmtree, folder)
    subprocess.run(
        ["protoc", f"--python_out={folder}", f"--grpc_out={folder}",
         "--plugin=protoc-gen-grpc=" + shutil.which("grpc_python_plugin"),
         "proto/common.proto", "proto/declaration.proto", "proto/endpoints.proto",
         "proto/names.proto", "proto/registry.proto"], cwd=ROOT, check=True)
    sys.path.insert(0, folder)


_generate_stubs()
from proto import common_pb2, registry_pb2 as pb, registry_pb2_grpc  # noqa: E402


def reason_name(number):
    return common_pb2.Reason.Name(number).removeprefix("REASON_").lower()


def call_reason(error):
    return dict(error.trailing_metadata())["rdmareg-reason"]


def hello(lowest=1, highest=1, features=0):
    return struct.pack("=IIIIQ", HELLO, lowest, highest, 0, features)


def dial(directory, name="fd.sock"):
    kind = socket.SOCK_SEQPACKET if name == "fd.sock" else socket.SOCK_STREAM
    connection = socket.socket(socket.AF_UNIX, kind)
    connection.connect(f"{directory}/{name}")
    connection.settimeout(DEADLINE)
    return connection


def channel(directory):
    # Without a pool of its own, grpcio shares one connection among channels.
    return grpc.insecure_channel(f"unix:{directory}/rpc.sock",
                                 [("grpc.use_local_subchannel_pool", 1)])


def read_refusal(frames):
    """Returns (reason, text), skipping the frames before it."""
    while True:
        try:
            frame = frames.recv(4096)
        except ConnectionResetError:  # The daemon closed with our frames unread.
            continue
        assert frame, "the daemon closed the connection without saying why"
        kind, reason = struct.unpack_from("=II", frame)
        if kind == REFUSAL:
            return reason_name(reason), frame[8:].decode()


class Refused(Exception):
    def __init__(self, error):
        super().__init__(error.message)
        self.reason = reason_name(error.reason)


class WireClient:
    def __init__(self, directory, features=0):
        self.frames = dial(directory)
        self.frames.send(hello(features=features))
        welcome, pages, _, _ = socket.recv_fds(self.frames, 4096, 2)
        assert struct.unpack_from("=I", welcome) == (WELCOME,), welcome
        self.features, self.epoch, self.id, self.window, token = struct.unpack(
            "=8xQQQI4x32s", welcome)
        self.token = token.decode()
        self.pages = pages
        self.liveness, self.status = (mmap.mmap(fd, 24, prot=mmap.PROT_READ) for fd in pages)
        self.channel = channel(directory)
        self.stub = registry_pb2_grpc.RegistryStub(self.channel)
        self.metadata = [("rdmareg-token", self.token)]
        self._next_id = 1

    def send(self, *fds, first_id=None):
        """Returns the id of the first."""
        first_id = first_id or self._next_id
        self._next_id = first_id + len(fds)
        socket.send_fds(self.frames, [struct.pack("=IIQ", DESCRIPTORS, len(fds), first_id)], fds)
        return first_id

    def call(self, method, **fields):
        return self.start(method, **fields).result()

    def start(self, method, **fields):
        request = getattr(pb, method + "Request")(**fields)
        return getattr(self.stub, method).future(request, metadata=self.metadata, timeout=DEADLINE)

    def method(self, service, name, channel=None):
        """Any method whose messages have been imported, on this client's channel or another."""
        symbols = symbol_database.Default()
        method = symbols.pool.FindServiceByName(f"rdmareg.v1.{service}").methods_by_name[name]
        return (channel or self.channel).unary_unary(
            f"/rdmareg.v1.{service}/{name}", lambda request: request.SerializeToString(),
            symbols.GetSymbol(method.output_type.full_name).FromString)

    def invoke(self, service, name, request):
        return self.method(service, name)(request, DEADLINE, self.metadata)

    def start_register(self, fd, offset, length, access=READ, **fields):
        fields.setdefault("descriptor_id", None if fd is None else self.send(fd))
        return self.start("Register", ranges=[
            pb.Range(offset=offset, length=length, access=access, **fields)])

    def register(self, *args, **fields):
        (result,) = self.start_register(*args, **fields).result().results
        if result.HasField("error"):
            raise Refused(result.error)
        return result.lease

    def release(self, lease_id):
        (result,) = self.call("Release", leases=[lease_id]).results
        if result.reason:
            raise Refused(result)

    def send_release(self, *lease_ids):
        self.frames.send(struct.pack(f"=II{len(lease_ids)}Q", RELEASE, len(lease_ids), *lease_ids))

    def released(self):
        return struct.unpack_from("=I", self.status, 16)[0]

    def usage(self):
        return {usage.resource: usage.used for usage in self.call("Describe").usage}

    def generation(self):
        return struct.unpack_from("=Q", self.status, 8)[0]

    def daemon_died(self):
        return bool(struct.unpack_from("=I", self.liveness, 4)[0] & 1 << 30)

    def close(self):
        self.frames.close()
        self.channel.close()
        while self.pages:
            os.close(self.pages.pop())
