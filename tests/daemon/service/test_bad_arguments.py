"""A bad argument fails its own call, with a reason, and leaves the client as it was."""

import grpc
import pytest
from google.protobuf import symbol_database
from google.protobuf.descriptor import FieldDescriptor as Field

from tests.daemon.service import wire as w
from tests.support import PAGE, memfd

from proto import endpoints_pb2, names_pb2  # Made by importing `wire`.

METHODS = [method for module in (w.pb, endpoints_pb2, names_pb2)
           for service in module.DESCRIPTOR.services_by_name.values() for method in service.methods]
BAD_VALUES = {
    Field.TYPE_STRING: ["", "\1" * 100_000, "\u20ac" * 30_000, "%s\0/../"],
    Field.TYPE_BYTES: [b"\xff", b"\xff" * 100_000],
    Field.TYPE_UINT32: [0, 2**31, 2**32 - 1],
    Field.TYPE_UINT64: [0, 2**63, 2**64 - 1],
    Field.TYPE_FIXED64: [0, 2**64 - 1],
    Field.TYPE_ENUM: [-1, 99],
    Field.TYPE_BOOL: [True],
}
# A bad value of these only makes the call wait.
SLOW = {"descriptor_id", "buffer_id", "shareable_id", "wait_ms"}


def mistakes(descriptor):
    """Yields functions that each spoil one field of such a message."""
    for field in descriptor.fields:
        name, repeated = field.name, field.label == Field.LABEL_REPEATED
        if field.message_type:
            for inner in mistakes(field.message_type):
                yield lambda m, name=name, repeated=repeated, inner=inner: inner(
                    getattr(m, name)[0] if repeated else getattr(m, name))
        elif name not in SLOW:
            for value in BAD_VALUES[field.type]:
                yield lambda m, name=name, repeated=repeated, value=value: (
                    getattr(m, name).append(value) if repeated else setattr(m, name, value))


@pytest.mark.parametrize("method", METHODS, ids=lambda method: method.name)
def test_a_bad_argument_fails_alone(daemon, wire, own, method):
    fd = own(memfd(PAGE))

    def part():
        return names_pb2.NewNamePart(part=names_pb2.NamePart(length=PAGE), buffer_id=wire.send(fd))

    kept = wire.register(fd, 0, PAGE).id
    draft = wire.invoke("Names", "CreateName", names_pb2.CreateNameRequest(name="a", first=part()))
    endpoint = wire.invoke("Endpoints", "CreateEndpoint",
                           endpoints_pb2.CreateEndpointRequest()).endpoint
    # Valid values for the other fields let the bad one reach the code that uses it.
    good = {
        "ranges": lambda: [w.pb.Range(descriptor_id=wire.send(fd), length=PAGE)],
        "first": part,
        "part": lambda: part() if method.name == "AddNamePart" else 0,
        "name": lambda: "b" if method.name == "CreateName" else "a",
        "replace": lambda: True,
        "version": lambda: draft.name.version,
        "id": lambda: endpoint.id,
        "endpoint": lambda: endpoint.id,
        "peer": lambda: endpoint.address,
    }
    make = symbol_database.Default().GetSymbol(method.input_type.full_name)
    for spoil in [lambda _: None, *mistakes(method.input_type)]:
        request = make(**{name: value() for name, value in good.items()
                          if name in method.input_type.fields_by_name})
        spoil(request)
        try:
            reply = wire.invoke(method.containing_service.name, method.name, request)
        except grpc.RpcError as error:
            assert w.call_reason(error) not in {"internal", "unavailable", "unauthenticated"}
        else:
            if method.name == "CreateName":
                wire.release(reply.lease.id)
    assert wire.generation() == 0
    wire.release(kept)
    if method.name == "CommitName":
        wire.invoke("Names", "RemoveName", names_pb2.NameRequest(name="a"))
