"""The demo checks its own steps. These tests see to it that it goes on passing."""

import subprocess
import sys

import pytest

from tests.support import ROOT


def demo(*arguments):
    return subprocess.run([sys.executable, "-m", "tests.demo", *arguments], cwd=ROOT,
                          capture_output=True, text=True)


def test_the_demo_moves_bytes_and_sees_two_refusals():
    done = demo()
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("REMOTE_ACCESS_ERROR") == 2


@pytest.mark.host
def test_the_soft_demo_says_that_nothing_crossed_a_wire():
    done = demo("--soft")
    assert done.returncode == 0, done.stdout + done.stderr
    assert "No bytes crossed a wire" in done.stdout


@pytest.mark.stock
def test_the_demo_gives_way_to_the_guest_on_a_nic_without_dmabuf():
    done = demo()
    assert done.returncode == 3
    assert "rxe0 cannot register a dma-buf" in done.stderr
