import contextlib

import pytest

only_cuda = pytest.mark.parametrize("gpu", ["cuda"], indirect=True)
only_hip = pytest.mark.parametrize("gpu", ["hip"], indirect=True)


@contextlib.contextmanager
def refused(reason, words):
    import rdmareg

    with pytest.raises(rdmareg.Error, match=words) as caught:
        yield
    assert caught.value.reason == reason, caught.value


def loopback(client):
    """Two endpoints of one client, connected to each other."""
    one, other = client.endpoint(), client.endpoint()
    one.connect(other.address)
    other.connect(one.address)
    return one, other
