"""./dev test: runs each kind of test on its machine, and adds up the cases."""

import argparse
import collections
import json
import os
import subprocess
import sys
import tempfile
import time
import urllib.parse
from pathlib import Path
from xml.etree import ElementTree

PYTEST = [sys.executable, "-m", "pytest", "-q"]
PYTEST_FOUND_NOTHING = 5
BAZEL_FOUND_NOTHING = 4
GUESTS: dict[str, list[str]] = {"guest": [], "stock": ["--stock"], "systemd": ["--systemd"]}


def outcome(case: ElementTree.Element) -> str:
    if case.find("failure") is not None or case.find("error") is not None:
        return "failed"
    if case.find("skipped") is not None or case.get("status") == "notrun":
        return "skipped"
    return "passed"


def summary(counts: collections.Counter[str]) -> str:
    skipped = f", {counts['skipped']} skipped" if counts["skipped"] else ""
    return f"{counts['passed']} passed, {counts['failed']} failed{skipped}"


class Run:
    def __init__(self, options: argparse.Namespace, results: Path) -> None:
        self.paths: list[str] = options.paths
        self.flags = [f"--config={options.config}"] if options.config else []
        self.slow = options.all or any(not Path(path).is_dir() for path in self.paths)
        self.results = results
        self.total: collections.Counter[str] = collections.Counter()
        self.lines: list[str] = []
        self.started = time.monotonic()

    def record(self, name: str, succeeded: bool, reports: list[Path]) -> None:
        counts = collections.Counter(
            outcome(case) for report in reports if report.exists()
            for case in ElementTree.parse(report).iter("testcase"))
        if not succeeded and not counts["failed"]:
            counts["failed"] = 1  # A build error or a crash, which no case reports.
        self.total += counts
        now = time.monotonic()
        self.lines.append(f"  {name:8} {now - self.started:4.0f} s  ({summary(counts)})")
        self.started = now

    def build(self) -> bool:
        succeeded = subprocess.call(["./dev", "build", *self.flags]) == 0
        self.record("build", succeeded, [])
        return succeeded

    def bazel(self) -> None:
        targets = [f"//{Path(path, '...')}" for path in self.paths or ["."]
                   if next(Path(path).rglob("BUILD.bazel"), None)]
        if not targets:
            return
        events = self.results / "events.json"
        status = subprocess.call(
            ["bazel", "test", "--keep_going", f"--build_event_json_file={events}", *self.flags,
             *([] if self.slow else ["--test_tag_filters=-slow"]), *targets])
        reports = [
            Path(urllib.parse.unquote(output["uri"].removeprefix("file://")))
            for line in (events.read_text().splitlines() if events.exists() else [])
            for output in json.loads(line).get("testResult", {}).get("testActionOutput", [])
            if output["name"] == "test.xml"]
        self.record("bazel", status in (0, BAZEL_FOUND_NOTHING), reports)

    def selection(self, mark: str) -> list[str] | None:
        """The command that runs the tests with this mark, if there are any."""
        command = [*PYTEST, "-m", mark if self.slow else f"{mark} and not slow", *self.paths]
        listing = subprocess.run([*command, "--collect-only"], capture_output=True)
        return None if listing.returncode == PYTEST_FOUND_NOTHING else command

    def package(self) -> None:
        if not self.flags and self.selection("packaged"):
            self.record("package", subprocess.call(["./dev", "package"]) == 0, [])

    def fetch_kubelet(self) -> None:
        if self.slow and self.selection("kubelet"):
            fetch = [sys.executable, "-m", "tests.deploy.kubernetes.programs"]
            self.record("kubelet", subprocess.call(fetch) == 0, [])

    def pytest(self, machine: str) -> None:
        command = self.selection(machine)
        if not command:
            return
        print(f"dev: end-to-end tests: {machine}", file=sys.stderr, flush=True)
        if machine in GUESTS:
            boot = ["./dev", "vm", "--no-build", *GUESTS[machine], "--share", str(self.results)]
            command = boot + command
        report = self.results / f"{machine}.xml"
        status = subprocess.call([*command, f"--junitxml={report}"], stdin=subprocess.DEVNULL)
        self.record(machine, status == 0, [report])


def main() -> int:
    parser = argparse.ArgumentParser(prog="./dev test")
    parser.add_argument("--all", action="store_true")
    parser.add_argument("--config")
    parser.add_argument("paths", nargs="*")
    options = parser.parse_intermixed_args()
    for path in options.paths:
        if not Path(path.partition("::")[0]).exists():
            parser.error(f"no {path} in the checkout")
    if options.config:
        os.environ["RDMAREG_OUT"] = f"out/{options.config}"

    with tempfile.TemporaryDirectory(prefix="rdmareg-results-") as results:
        run = Run(options, Path(results))
        if run.build():
            run.bazel()
            run.package()
            run.fetch_kubelet()
            for machine in ("host", *GUESTS):
                run.pytest(machine)
    print("", *run.lines, summary(run.total), sep="\n")
    return 1 if run.total["failed"] or not run.total else 0


if __name__ == "__main__":
    sys.exit(main())
