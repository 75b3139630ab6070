import contextlib
import signal

import pytest

from tests.deploy.kubernetes.plugin import Plugin, tenants
from tests.support import wait_until


@pytest.fixture
def kubelet():
    from tests.deploy.kubernetes.fake_kubelet import FakeKubelet

    kubelet = FakeKubelet()
    yield kubelet
    kubelet.stop()


@pytest.fixture
def start_plugin(request, start_daemon, kubelet):
    """Plugin(...). When the test ends, its pods are deleted and nothing of them may be left."""
    with contextlib.ExitStack() as stack:
        def finish(plugin, daemon):
            try:
                if not hasattr(request.node, "failed") and plugin.process.returncode is None:
                    kubelet.let_plugin_look()
                    kubelet.pods.clear()
                    wait_until(lambda: not tenants(daemon), "the tenants to go")
                    wait_until(lambda: not list(daemon.runtime_dir.glob("tenants/*")),
                               "the directories to go")
                    assert plugin.stop() == 0
            finally:
                plugin.stop(signal.SIGKILL)
                print(f"the plugin's log:\n{plugin.log()[-20000:]}")

        def start(daemon, *args, **options):
            plugin = Plugin(daemon, kubelet, *args, **options)
            stack.callback(finish, plugin, daemon)
            return plugin

        yield start


@pytest.fixture
def plugin(start_plugin, daemon):
    return start_plugin(daemon)


@pytest.fixture
def enter(start_plugin):
    """enter(pod or container) is a client inside it, closed when the test ends."""
    import rdmareg

    with contextlib.ExitStack() as stack:
        yield lambda workload: stack.enter_context(rdmareg.connect(str(workload.directory)))
