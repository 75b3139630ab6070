import pytest

from tests.names.helpers import remove_all


@pytest.fixture
def start_daemon(start_daemon):
    """Names outlive clients, so the check for leaks comes after their removal."""
    daemons = []

    def start(*args, **options):
        daemons.append(start_daemon(*args, **options))
        return daemons[-1]

    yield start
    for daemon in daemons:
        if daemon.process.poll() is None:
            remove_all(daemon)
