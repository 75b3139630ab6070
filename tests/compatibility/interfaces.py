"""Reduces each released interface to facts, one a line, that may be added to but never changed.

`python3 -m tests.compatibility.interfaces` adds the new facts to the snapshots.
"""

import ctypes
import subprocess
from pathlib import Path

from clang import cindex
from google.protobuf import descriptor_pb2

from tests.support import ROOT

Kind = cindex.CursorKind
Field = descriptor_pb2.FieldDescriptorProto

# Not part of any layout: the newest protocol that this release speaks, and sets that grow.
MAY_CHANGE = {"kMaxProtocol", "kKnownFlags", "kReasonNames"}


def constant(cursor):
    """The value of a constexpr variable. The bindings do not wrap this part of libclang."""
    library = cindex.conf.lib

    def call(name, result, argument):
        function = library[name]
        function.restype = result
        return function(argument)

    value = ctypes.c_void_p(call("clang_Cursor_Evaluate", ctypes.c_void_p, cursor))
    if value and call("clang_EvalResult_getKind", ctypes.c_int, value) == 1:
        return call("clang_EvalResult_getAsLongLong", ctypes.c_longlong, value)
    return " ".join(token.spelling for token in cursor.get_tokens()).partition("= ")[2]


def declarations(cursor, scope, fixed_size):
    name = scope + cursor.spelling
    if cursor.kind == Kind.FUNCTION_DECL:
        if cursor.linkage == cindex.LinkageKind.EXTERNAL and name.startswith("rdmareg_"):
            yield f"{name}: {cursor.type.spelling}"
    elif cursor.kind == Kind.TYPEDEF_DECL:
        yield f"{name} is {cursor.underlying_typedef_type.spelling}"
    elif cursor.kind == Kind.FIELD_DECL:
        # A reserved field is there to be given a meaning later.
        if not cursor.spelling.startswith("reserved"):
            yield f"{name} at {cursor.get_field_offsetof() // 8}: {cursor.type.spelling}"
    elif cursor.kind == Kind.ENUM_CONSTANT_DECL and cursor.spelling not in MAY_CHANGE:
        yield f"{name} = {cursor.enum_value}"
    elif cursor.kind == Kind.VAR_DECL and cursor.spelling not in MAY_CHANGE:
        yield f"{name} = {constant(cursor)}"
    elif cursor.kind in (Kind.NAMESPACE, Kind.STRUCT_DECL, Kind.ENUM_DECL):
        if cursor.kind == Kind.STRUCT_DECL and cursor.is_definition() and fixed_size(cursor):
            yield f"{name} has {cursor.type.get_size()} bytes"
        inner = f"{name}." if cursor.spelling and cursor.kind != Kind.NAMESPACE else scope
        for child in cursor.get_children():
            yield from declarations(child, inner, fixed_size)


def header_facts(header, flags, fixed_size, covers=None):
    builtin = subprocess.check_output(["clang", "-print-resource-dir"], text=True).strip()
    unit = cindex.Index.create().parse(
        str(ROOT / header), [*flags, f"-resource-dir={builtin}", "-fparse-all-comments"])
    assert not [str(problem) for problem in unit.diagnostics if problem.severity >= problem.Error]
    for cursor in unit.cursor.get_children():
        if str(cursor.location.file).startswith(str(ROOT / (covers or header))):
            yield from declarations(cursor, "", fixed_size)


def c_abi():
    return header_facts("client/include/rdmareg.h", ["-xc", f"-I{ROOT}/client/include"],
                        lambda struct: "never grows" in (struct.raw_comment or ""),
                        covers="client/include")


def layout(header, fixed_size):
    return lambda: header_facts(f"proto/{header}", ["-xc++", "-std=c++20", f"-I{ROOT}"],
                                lambda struct: fixed_size)


def type_facts(scope, messages, enums):
    for enum in enums:
        for value in enum.value:
            yield f"{scope}.{enum.name}.{value.name} = {value.number}"
    for message in messages:
        name = f"{scope}.{message.name}"
        for field in message.field:
            kind = field.type_name[1:] or Field.Type.Name(field.type)[5:].lower()
            if field.label == Field.LABEL_REPEATED:
                kind = f"repeated {kind}"
            if field.HasField("oneof_index"):
                kind += f" in {message.oneof_decl[field.oneof_index].name}"
            yield f"{name}.{field.name} = {field.number}: {kind}"
        yield from type_facts(name, message.nested_type, message.enum_type)


def protobuf():
    sources = sorted(str(path.relative_to(ROOT)) for path in ROOT.glob("proto/*.proto"))
    files = descriptor_pb2.FileDescriptorSet.FromString(subprocess.check_output(
        ["protoc", "--descriptor_set_out=/dev/fd/1", *sources], cwd=ROOT))
    for file in files.file:
        yield from type_facts(file.package, file.message_type, file.enum_type)
        for service in file.service:
            for method in service.method:
                request = "stream " * method.client_streaming + method.input_type[1:]
                response = "stream " * method.server_streaming + method.output_type[1:]
                yield f"{file.package}.{service.name}/{method.name}: {request} -> {response}"


INTERFACES = {
    "c_abi": c_abi,
    "protobuf": protobuf,
    "frames": layout("frames.h", fixed_size=False),
    "status_page": layout("status_page.h", fixed_size=False),
    "ring": layout("ring.h", fixed_size=True),
}


def snapshot(name):
    return Path(__file__).with_name("snapshots") / f"{name}.txt"


def released(name):
    return snapshot(name).read_text().splitlines() if snapshot(name).exists() else []


if __name__ == "__main__":
    for name, facts in INTERFACES.items():
        lines = dict.fromkeys([*released(name), *facts()])
        snapshot(name).write_text("".join(f"{line}\n" for line in lines))
