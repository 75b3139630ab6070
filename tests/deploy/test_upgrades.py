"""Upgrading the first release's .deb, and the life of the .rpm, on a throwaway copy of this host.

No systemd runs there. test_service.py upgrades a daemon that is running.
"""

import os

import pytest

from tests.deploy import released
from tests.deploy.packages import VERSION, package, run

pytestmark = [pytest.mark.packaged, pytest.mark.slow,
              pytest.mark.skipif(os.geteuid() != 0, reason="only root can install a package")]

UNITS = "rdmaregd.service rdmaregd.socket rdmaregd-admin.socket"
EDIT = "echo '# Edited.' >/etc/rdmareg/rdmareg.toml"
# Answers `is-active` as the last start or stop left it, and passes `enable` and `disable` on.
SYSTEMCTL = """#!/bin/sh
case $* in
  *is-active*) test -e /run/active ;;
  *able*) exec /usr/bin/systemctl.real --root=/ "$@" ;;
  start*) touch /run/active; echo "$@" >>/run/calls ;;
  stop*) rm /run/active; echo "$@" >>/run/calls ;;
  restart*) echo "$@" >>/run/calls ;;
esac
"""


@pytest.fixture
def on_a_copy(tmp_path):
    """Runs a script in an overlay of /, with the given packages as $1 and so on."""
    enter = """mount -t tmpfs none "$0"; cd "$0"; mkdir upper work root
        mount -t overlay none -o lowerdir=/,upperdir=upper,workdir=work root
        for each in dev proc; do mount --rbind /$each root/$each; done
        mount -t tmpfs none root/run
        script=$1; shift; cp "$@" root/run; rm -f root/var/lib/man-db/auto-update
        exec /usr/sbin/chroot root sh -exc "cd /run; $script" - $(basename -a "$@")"""
    return lambda script, *packages: run("unshare", "--mount", "sh", "-ec", enter, tmp_path, script,
                                         *packages, env={"PATH": "/usr/sbin:/usr/bin"})


@pytest.mark.released
def test_the_deb_upgrades_the_first_release(on_a_copy):
    first = run("dpkg-deb", "--field", released.deb(), "Version").strip()
    run("dpkg", "--compare-versions", VERSION, "gt", first)  # Or apt would not offer it.
    printed = on_a_copy(f"""
        dpkg --install $1 >&2; {EDIT}
        dpkg --force-confold --install $2 >&2
        dpkg-query --show --showformat='${{Version}} ${{db:Status-Status}}\\n' rdmareg
        dpkg --verify rdmareg | awk '{{ print $NF }}' | grep -v ^/usr/share/
        rdmaregd --version >&2; cat /etc/rdmareg/rdmareg.toml; systemctl is-enabled {UNITS}
        dpkg --purge rdmareg >&2; find /etc /usr/bin /usr/lib/systemd -name 'rdmareg*'
        test ! -e /usr/lib/rdmareg""", released.deb(), package("deb"))
    assert printed.splitlines() == [f"{VERSION} installed", "/etc/rdmareg/rdmareg.toml",
                                    "# Edited.", *["enabled"] * 3]


def test_the_rpms_scriptlets_start_the_service_once_and_stop_it_only_on_removal(on_a_copy):
    # This host's libraries are in dpkg's database, where rpm does not look.
    rpm = "rpm --dbpath=/run/database --nodeps"
    printed = on_a_copy(f"""
        mkdir -p /run/systemd/system; mv /usr/bin/systemctl /usr/bin/systemctl.real
        echo '{SYSTEMCTL}' >/usr/bin/systemctl; chmod +x /usr/bin/systemctl
        {rpm} --install $1; id -un rdmareg; rdmaregd --version >&2; {EDIT}
        {rpm} --reinstall $1 | grep -o 'run: .*'
        cat /etc/rdmareg/rdmareg.toml; systemctl is-enabled {UNITS}
        {rpm} --erase rdmareg; cat /run/calls
        find /etc /usr/bin /usr/lib/systemd -name 'rdmareg*' ! -type d
        test ! -e /usr/lib/rdmareg""", package("rpm"))
    assert printed.splitlines() == [
        "rdmareg", "run: systemctl restart rdmaregd", "# Edited.", *["enabled"] * 3,
        "start rdmaregd.service", f"stop {UNITS}", "/etc/rdmareg/rdmareg.toml.rpmsave"]
