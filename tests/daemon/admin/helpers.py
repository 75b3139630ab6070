import contextlib
import re
import shlex

import pytest

from tests.support import wait_until

RED_AND_BLUE = """
[tenants.blue]
directory = true
[tenants.red]
directory = true
"""

# Tries to end the line, forge an entry, leave its quotes, clear the screen and reverse the text.
HOSTILE = 'a\naudit event=grant" x="\\\x1b[2J\x9b\u202e%s{}'
HOSTILE_SHOWN = r'a\x0aaudit event=grant" x="\\x1b[2J\xc2\x9b\xe2\x80\xae%s{}'


def crowd(count):
    """Configuration for that many tenants."""
    return "".join(f"tenants.t{i}.users = {1000 + i}\n" for i in range(count))


@contextlib.contextmanager
def refused(reason, *words):
    import rdmareg

    with pytest.raises(rdmareg.Error) as caught:
        yield
    assert caught.value.reason == reason, caught.value
    for word in words:
        assert word in caught.value.message


def reload(daemon, config):
    daemon.config_path.write_text(config)
    return daemon.ctl("reload").stdout


def table(daemon, *args):
    """The rows that a subcommand prints, by heading."""
    lines = daemon.ctl(*args).stdout.splitlines()
    headings, *rows = (re.split(r"  +", line.strip()) for line in lines)
    assert all(len(row) == len(headings) for row in rows), lines
    return [dict(zip(headings, row)) for row in rows]


def audit(daemon, **wanted):
    """The audit entries with these fields, once there is one."""
    def find():
        lines = re.findall(r"^\S+ info audit (.*)\n", daemon.log(), re.MULTILINE)
        entries = [dict(field.split("=", 1) for field in shlex.split(line)) for line in lines]
        return [entry for entry in entries if wanted.items() <= entry.items()]

    return wait_until(find, f"an audit entry with {wanted}")
