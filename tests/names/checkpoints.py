"""Safetensors files, sound and damaged, written with no library."""

import json
import random
import re


def file_with(header, data=b""):
    """The bytes of a safetensors file with this header, which is not padded."""
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def safetensors_of(tensors):
    """`tensors` maps each key to the format's dtype, a shape and bytes."""
    header, end = {"__metadata__": {"format": "pt"}}, 0
    for key, (dtype, shape, data) in tensors.items():
        header[key] = {"dtype": dtype, "shape": shape, "data_offsets": [end, end + len(data)]}
        end += len(data)
    return file_with(header, b"".join(data for _, _, data in tensors.values()))


def save(path, **contents):
    """Writes a safetensors file with a tensor of bytes for each keyword."""
    path.write_bytes(safetensors_of({key: ("U8", [len(v)], v) for key, v in contents.items()}))
    return path


def damaged_copies(good, count, seed=0):
    """Copies of a safetensors file, with a few bytes or JSON values changed in each."""
    chance = random.Random(seed)
    length = int.from_bytes(good[:8], "little")
    values = [b"0", b"1", b"2", b"8", b"-1", b"1.0", b"true", b"null", b"[]", b"{}", b'"F4"',
              b'"U8"', b'"F6_E2M3"', b'"\\ud800"', b"%d" % 2**63, b"%d" % 2**64, b"NaN",
              b"[" * 2000]
    for _ in range(count):
        header, data = bytearray(good[8:8 + length]), good[8 + length:]
        for _ in range(chance.randint(1, 2)):
            if chance.random() < 0.8:
                token = chance.choice(list(re.finditer(rb'\d+|"\w+"|\[[\d, ]*\]', bytes(header))))
                header[token.start():token.end()] = chance.choice(values)
            else:
                at = chance.randrange(len(header))
                header[at:at + chance.randrange(3)] = chance.randbytes(chance.randrange(3))
        whole = bytearray(file_with(bytes(header), data))
        if chance.random() < 0.1:
            whole[chance.randrange(8)] = chance.randrange(256)
        yield bytes(whole[:chance.randrange(len(whole))] if chance.random() < 0.1 else whole)
