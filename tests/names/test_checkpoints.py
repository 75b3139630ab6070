"""`load` reads every valid safetensors checkpoint, and names the file in any other."""

import contextlib
import json
import os
import re

import numpy as np
import pytest

import rdmareg
from rdmareg._names.checkpoint import File, read_header
from tests.names.checkpoints import damaged_copies, file_with, safetensors_of, save
from tests.names.helpers import assert_equal, listed, refused
from tests.support import pattern

NUMPY_TYPES = {"BOOL": "?", "U8": "u1", "I8": "i1", "U16": "u2", "I16": "i2", "F16": "f2",
               "U32": "u4", "I32": "i4", "F32": "f4", "U64": "u8", "I64": "i8", "F64": "f8",
               "C64": "c8"}
OTHER_BITS = {"BF16": 16, "F8_E4M3": 8, "F8_E4M3FNUZ": 8, "F8_E5M2": 8, "F8_E5M2FNUZ": 8,
              "F8_E8M0": 8, "F6_E2M3": 6, "F6_E3M2": 6, "F4": 4}
GOOD = safetensors_of({"a": ("F32", [2, 2], pattern(16)), "none": ("I8", [0, 3], b""),
                       "b": ("U16", [], b"xy"), "c": ("U8", [2], b"pq")})


def entry(dtype="U8", shape=(4,), offsets=(0, 4)):
    return {"dtype": dtype, "shape": shape, "data_offsets": offsets}


def contents(state):
    return {key: bytes(value) for key, value in state.items()}


def test_every_type_and_shape_arrives_aligned(client, tmp_path):
    expected, tensors = {}, {}
    for kind, code in NUMPY_TYPES.items():
        for shape in ([3, 5], [], [0], [2, 0, 4]):
            key = f"{kind}\n{shape}é"
            expected[key] = array = np.arange(1, 1 + np.prod(shape)).astype(code).reshape(shape)
            tensors[key] = kind, shape, array.tobytes()
    (path := tmp_path / "file").write_bytes(safetensors_of(tensors))
    state = client.load("numpy", path)
    assert_equal(state, expected)
    assert all(a.ctypes.data % 256 == 0 and not a.flags.writeable for a in state.values())

    tensors = {f"{kind}{shape}": (kind, shape, pattern(12 * bits // 8))
               for kind, bits in OTHER_BITS.items() for shape in ([3, 4], [4, 3])}
    path.write_bytes(safetensors_of(tensors))
    assert contents(client.load("others", path)) == {key: t[2] for key, t in tensors.items()}


def test_headers_as_other_writers_make_them(client, tmp_path):
    backwards = {"late": entry(offsets=[4, 8]), "none": entry(shape=[0], offsets=[4, 4]),
                 "early": {**entry(), "note": 1}, "__metadata__": None}
    for number, (data, expected) in enumerate([
        (file_with({}), {}),
        (file_with(b" \n{}\t\r   "), {}),
        (file_with(backwards, b"abcdefgh"), {"late": b"efgh", "none": b"", "early": b"abcd"}),
    ]):
        (path := tmp_path / str(number)).write_bytes(data)
        assert contents(client.load("model", path, framework="bytes")) == expected


def test_a_bad_file_is_named_and_leaves_nothing(daemon, client, tmp_path):
    twice = b'{"a": %s, "a": %s}' % ((json.dumps(entry()).encode(),) * 2)
    path = tmp_path / "bad.safetensors"
    for data, words in [
        (b"", "truncated"), (GOOD[:5], "truncated"), (GOOD[:30], "truncated"),
        (GOOD[:-1], f"truncated: it has {len(GOOD) - 1} bytes and needs at least {len(GOOD)}"),
        (GOOD + b"x", "1 bytes after"),
        ((100_000_001).to_bytes(8, "little") + b"{}", "the limit is 100000000"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"PK\x03\x04\x00\x00\x08\x08\x00", "torch.save"),
        (file_with(b"\xff{}"), "damaged header"), (file_with([]), "not a JSON object"),
        (file_with(b"[" * 100_000), "damaged header"), (file_with(twice, b"1234"), "twice"),
        (file_with({"a": entry("F5")}, b"1234"), "'F5', is unknown"),
        (file_with({"a": entry(shape=[5])}, b"1234"), "does not take"),
        (file_with({"a": entry("F4", [7])}, b"1234"), "does not take"),
        (file_with({"a": entry(shape=[-2, -2])}, b"1234"), "shape"),
        (file_with({"a": entry(shape=[True, 4])}, b"1234"), "shape"),
        (file_with({"a": entry(shape=[0, 2**62, 4], offsets=[0, 0])}), "too large"),
        (file_with({"a": entry(offsets=[1, 5])}, b"12345"), "gap or an overlap"),
        (file_with({"a": entry(), "b": entry()}, b"1234"), "gap or an overlap"),
    ]:
        path.write_bytes(data)
        with refused("invalid", f"{re.escape(str(path))}.*{words}"):
            client.load("model", path)
    os.mkfifo(tmp_path / "pipe")
    with refused("invalid", "not a regular file"):
        client.load("model", tmp_path / "pipe")
    with refused("not_found", r"no\\x1bthing"):
        client.load("model", tmp_path / "no\x1bthing")
    assert not listed(daemon)


def test_shards_in_a_hugging_face_cache(daemon, client, tmp_path):
    (blobs := tmp_path / "blobs").mkdir()
    (snapshot := tmp_path / "snapshots/0123").mkdir(parents=True)
    with refused("not_found", "snapshots/COMMIT"):
        client.load("model", tmp_path)
    one, two = (f"model-0000{n}-of-00002.safetensors" for n in (1, 2))
    (snapshot / one).symlink_to("../../blobs/" + save(blobs / "1", a=b"A", b=b"B").name)
    with refused("invalid", "not their index"):
        client.load("model", snapshot)
    (snapshot / two).symlink_to("../../blobs/2")
    (index := snapshot / "model.safetensors.index.json").symlink_to("../../blobs/index")
    save(snapshot / "consolidated.safetensors", other=b"?")

    def load(**names):
        # With a byte order mark and CRLF, as an editor on Windows saves it.
        index.write_text(json.dumps({"weight_map": names}, indent=1), "utf-8-sig", newline="\r\n")
        return contents(client.load("model", snapshot))

    with refused("not_found", f"{two}.* link to '../../blobs/2'"):
        load(a=one, b=one, c=two)
    save(blobs / "2", c=b"C")
    with refused("invalid", f"{two}' lacks 'd'"):
        load(a=one, b=one, c=two, d=two)
    with refused("invalid", f"{one}' has 'b', which belongs to another"):
        load(a=one, b=two, c=two)
    for outside in ("../../blobs/2", str(blobs / "2"), "a\0", 7):
        with refused("invalid", "no file in its folder"):
            load(c=outside)
    assert not listed(daemon)
    assert load(a=one, b=one, c=two) == {"a": b"A", "b": b"B", "c": b"C"}
    assert contents(client.load("by-index", index)) == {"a": b"A", "b": b"B", "c": b"C"}


def test_a_folder_with_no_index_must_have_one_file(client, tmp_path):
    save(tmp_path / "fp32.safetensors", a=b"A")
    assert contents(client.load("model", tmp_path)) == {"a": b"A"}
    save(tmp_path / "fp16.safetensors", a=b"a")
    with refused("invalid", "both 'fp16.safetensors' and 'fp32.safetensors'"):
        client.load("model", tmp_path)


@pytest.mark.parametrize("count", [1000, pytest.param(30_000, marks=pytest.mark.slow)])
def test_fuzzed_headers_are_refused_or_cover_their_file_exactly(tmp_path, monkeypatch, count):
    monkeypatch.setattr("rdmareg._names.checkpoint.identity", lambda status: ())  # It sleeps.
    accepted = 0
    for data in damaged_copies(GOOD, count, seed=count):
        (path := tmp_path / "file").write_bytes(data)
        with contextlib.ExitStack() as closing:
            try:
                tensors = read_header(File(path, closing)).values()
            except rdmareg.Error as error:
                assert error.reason == "invalid" and str(path) in error.message, data
                continue
        accepted += 1
        covered = sorted(at for t in tensors for at in range(t.position, t.position + t.length))
        assert covered == list(range(8 + int.from_bytes(data[:8], "little"), len(data))), data
        assert all(np.prod(t.shape) * t.itemsize == t.length for t in tensors), data
    assert 0 < accepted < count / 2
