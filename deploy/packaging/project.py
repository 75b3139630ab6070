"""The checkout that is being packed."""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
DEPLOY = ROOT / "deploy"
VERSION = (ROOT / "VERSION").read_text().strip()
