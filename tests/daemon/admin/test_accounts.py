"""Users and groups that cannot be looked up when the daemon starts."""

import ctypes
import os

import pytest

from tests.support import wait_until

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="only root can mount a user database")

POLICY = """
tenants.numbered.users = [1001]
tenants.named.users = ["alice"]
tenants.team.groups = [3000]
"""
ALICE = "alice:x:1002:1002::/:/bin/sh\n"


@pytest.fixture
def passwd(tmp_path):
    (tmp_path / "passwd").touch()
    return tmp_path / "passwd"


@pytest.fixture
def start(start_daemon, passwd):
    """A daemon whose only user database is `passwd`. Lookups fail while that is unreadable."""
    nsswitch = passwd.with_name("nsswitch.conf")
    nsswitch.write_text("passwd: files\n")

    def mount_them():
        libc = ctypes.CDLL(None)
        new_mount_namespace, bind, all_private = 0x20000, 0x1000, 0x44000
        assert libc.unshare(new_mount_namespace) == 0
        assert libc.mount(None, b"/", None, all_private, None) == 0
        for path in (passwd, nsswitch):
            assert libc.mount(bytes(path), f"/etc/{path.name}".encode(), None, bind, None) == 0

    return lambda: start_daemon(POLICY, preexec_fn=mount_them)


@pytest.fixture
def tenant(spawn):
    def ask(daemon, uid, **identity):
        with spawn(daemon, uid=uid, **identity) as process:
            return process.run("""
                error = rdmareg.probe().error
                error.message if error else rdmareg.connect().describe().tenant""")

    return ask


def test_an_unknown_user_is_a_warning_and_is_found_later(start, passwd, tenant):
    daemon = start()
    (warning,) = daemon.status()["config_warnings"]
    assert 'tenants.named.users: expected a user of this host or a number, not "alice"' in warning
    assert (tenant(daemon, 1001), tenant(daemon, 1003)) == ("numbered", "uid:1003")
    assert "alice" in daemon.ctl("reload").stdout

    passwd.write_text(ALICE)
    daemon.wait_for(config_warnings=[])
    assert tenant(daemon, 1002) == "named"

    passwd.write_text("")
    assert "the running policy stays" in daemon.ctl("reload", check=False).stderr
    assert tenant(daemon, 1002) == "named"


def test_while_lookups_fail_nobody_gets_a_tenant_that_may_be_the_wrong_one(start, passwd, tenant):
    passwd.write_text(ALICE)
    passwd.chmod(0)
    daemon = start()
    wait_until(lambda: "cannot look up alice" in daemon.log())
    assert tenant(daemon, 1001) == "numbered"
    for uid, groups in [(1002, []), (1002, [3000])]:
        assert "lookup of users and groups is failing" in tenant(daemon, uid, groups=groups)

    passwd.chmod(0o644)
    daemon.wait_for(config_warnings=[])
    assert (tenant(daemon, 1002, groups=[3000]), tenant(daemon, 1003)) == ("named", "uid:1003")
