"""A model outlives an upgrade, so its index is read, and written, as the first release did."""

import numpy as np

from tests.compatibility.interfaces import snapshot
from tests.names.helpers import assert_equal


def released_state():
    tied = np.arange(6, dtype="<f4").reshape(2, 3)
    return {"tied": tied, "reversed": tied.T[::-1], "row": tied[1], "empty": tied[:0]}


def test_a_model_index(client):
    state, index = released_state(), snapshot("model_index").read_bytes().strip()
    with client.create("released", 256) as data, data.add_part(len(index)) as last:
        data.memory[:24] = state["tied"].tobytes()
        last.memory[:] = index
        data.commit()
    with client.attach("released") as model:
        assert_equal(model, state)
    with client.publish("new", state) as model:
        assert model.leases[-1].memory == index
    client.remove("released")
    client.remove("new")
