"""The README's example runs, and the manual's links lead somewhere."""

import re

from tests.support import ROOT


def test_the_example_moves_its_bytes(daemon, monkeypatch, capsys):
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.S)
    monkeypatch.setenv("RDMAREG_DIR", str(daemon.client_dir))
    exec(example, {})
    assert capsys.readouterr().out.startswith("b'hello' 0x")


def test_links_lead_to_files():
    broken = [
        (page.name, target) for page in (ROOT / "README.md", *ROOT.glob("docs/*.md"))
        for target in re.findall(r"\]\(([^)#:]+)[)#]", page.read_text())
        if not (page.parent / target).exists()]
    assert not broken
