"""The Helm chart under test."""

import json
import os
import subprocess
import tempfile

import yaml

from tests.deploy.kubernetes.programs import program
from tests.support import DEADLINE, ROOT

CHART = ROOT / "deploy/kubernetes/chart"


def helm(*args, values=None, kubeconfig=os.devnull):
    """Returns the CompletedProcess. Helm sees none of the user's settings or clusters."""
    with tempfile.TemporaryDirectory() as home:
        return subprocess.run(
            [program("helm"), *args, "--values=-"], input=json.dumps(values or {}), text=True,
            capture_output=True, timeout=DEADLINE, env={"HOME": home, "KUBECONFIG": kubeconfig})


def render(**values):
    """The chart's objects by kind."""
    done = helm("template", "rdmareg", CHART, "--namespace=kube-system", values=values)
    assert done.returncode == 0, done.stderr
    return {item["kind"]: item for item in yaml.safe_load_all(done.stdout)}
