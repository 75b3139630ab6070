"""JAX arrays, on whatever JAX runs on: the CPU under ./dev test, and a GPU under tests/gpu/run."""

import numpy as np
import pytest

from tests.frameworks.helpers import need
from tests.names.helpers import refused

jax = need("jax")
jnp = need("jax.numpy")
jax.config.update("jax_num_cpu_devices", 2)

types = pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float8_e4m3fn"])


def staged(client, array):
    """`soft` cannot reach the memory of a real GPU."""
    return client.register(array, force_staging=True)


@jax.jit
def slowly(value):
    size = 4096 if jax.default_backend() == "gpu" else 128
    mean = jnp.full((size, size), 1 / size) * (value > 0)
    ones = jax.lax.fori_loop(0, 200, lambda _, rows: rows @ mean, jnp.ones_like(mean))
    return jnp.round(ones[:64, :64]) * value


@pytest.mark.parametrize("way", ["send", "publish"])
def test_an_array_that_is_still_being_computed_is_waited_for(client, loop, way):
    slowly(1.0).block_until_ready()
    for value in (2.0, 3.0, 4.0):
        array = slowly(value)
        if way == "send":
            found = np.frombuffer(loop.sent_by(staged(client, array)), np.float32)
        else:
            found = client.publish(f"model{value}", {"w": array}, to="host")["w"]
        assert set(found.ravel().tolist()) == {value}


@types
def test_an_array_is_read_only(client, loop, dtype):
    array = jnp.arange(8).astype(dtype)
    with refused("denied", "read-only"):
        client.register(array, "w", allow_staging=True)
    lease = staged(client, array)
    assert loop.sent_by(lease) == np.asarray(array).tobytes()
    with refused("denied"):
        loop.read_into(lease, bytes(array.nbytes))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float8_e4m3fn", "bool", "int4"])
def test_what_is_published_works_in_jax(client, dtype):
    array = (jnp.arange(12) % 4).astype(dtype).reshape(3, 4)
    state = {"array": array, "scalar": array[1, 1], "empty": array[:0]}
    client.publish("model", state)
    for key, found in client.attach("model").items():
        found = jnp.asarray(found)
        assert (found.dtype, found.shape) == (state[key].dtype, state[key].shape), key
        assert np.asarray(found).tobytes() == np.asarray(state[key]).tobytes(), key


@pytest.mark.parametrize("convert", [jnp.asarray, jnp.array, jnp.from_dlpack])
def test_an_array_made_from_a_model_outlives_it(client, convert):
    client.publish("model", {"w": jnp.arange(4096.0)})
    array = convert(client.attach("model", writable=True)["w"]).block_until_ready()
    client.remove("model")
    other = client.publish("other", {"w": jnp.zeros(4096)})
    assert (array + 1).tolist() == list(range(1, 4097))
    other.release()


def test_a_deleted_array_is_stale(client, loop):
    array = jnp.arange(1024.0)
    lease = staged(client, array)
    array.delete()
    for use in (lambda: loop.sent_by(lease), lease.sync, lambda: client.register(array),
                lambda: client.publish("model", {"w": array})):
        with refused("stale"):
            use()


def test_a_registered_array_can_be_donated(client, loop):
    array = jnp.arange(1024.0)
    lease = staged(client, array)
    loop.sent_by(lease)
    assert jax.jit(lambda values: -values, donate_argnums=0)(array)[5] == -5
    with refused("stale", "moved or freed"):
        loop.sent_by(lease)


def test_a_sharded_array_is_published_whole_and_registered_by_its_shards(client):
    mesh = jax.sharding.Mesh(jax.devices("cpu"), ["rows"])
    sharding = jax.NamedSharding(mesh, jax.sharding.PartitionSpec("rows"))
    array = jax.device_put(np.arange(8, dtype=np.int32), sharding)
    assert client.publish("model", {"w": array})["w"].tolist() == list(range(8))
    with refused("unsupported", "addressable_shards"):
        client.register(array)
    shards = client.register([shard.data for shard in array.addressable_shards])
    assert [lease.length for lease in shards] == [16, 16]


def test_random_keys_are_refused_with_the_remedy(client):
    with refused("unsupported", "key_data"):
        client.publish("model", {"key": jax.random.key(0)})
