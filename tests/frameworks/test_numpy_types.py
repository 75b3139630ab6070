"""The types that ml_dtypes adds to NumPy, which have no buffer protocol."""

import numpy as np
import pytest

from tests.frameworks.helpers import need
from tests.names.helpers import assert_equal, refused

ml_dtypes = need("ml_dtypes")


@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn", "float8_e5m2", "int4", "uint2"])
def test_they_are_registered_and_published(client, loop, name):
    array = (np.arange(6) % 4).astype(getattr(ml_dtypes, name)).reshape(2, 3)
    state = {"array": array, "transposed": array.T, "scalar": array[1, 2], "empty": array[:0]}
    client.publish("model", state)
    attached = client.attach("model")
    assert_equal(attached, state)
    for leases in (client.register(state), client.register(attached, "r")):
        assert loop.sent_by(leases["array"]) == array.tobytes()
        assert loop.sent_by(leases["scalar"]) == array[1, 2].tobytes()

    target = np.zeros_like(array)
    loop.read_into(client.register(target), array.tobytes())
    assert np.array_equal(target, array)
    for read_only in (attached["array"], array[1, 2]):
        with refused("denied", "read-only"):
            client.register(read_only, "w", allow_staging=True)
