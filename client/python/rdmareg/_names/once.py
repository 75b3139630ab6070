"""Lets one process fill a name from a source, while the others wait and then attach.

A model's index records a digest of its source, and the version that was made from it. So a name
is attached only if neither the source nor the name has changed since.

The process that fills the name first takes a claim, which is a draft of a second name that is
never committed, and so ends with the process. The name's own draft would come too late: by then
its memory is allocated, and a GPU may not have room for two.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import time
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Callable

from .. import _native
from .._errors import Error
from .._memory.lease import release
from . import model as _model
from .buffers import NamedLease, NameInfo
from .model import Model

if TYPE_CHECKING:
    from .._client import Client

_POLL_SECONDS = 0.02
_ENDED = ("not_found", "expired", "revoked", "stale")


def digest(*facts: Any) -> str:
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()


def uuid_of(place: int | str | None) -> str | None:
    """Processes may number their GPUs differently."""
    if place is None:
        return None
    return _native.gpu_info(_native.gpu_find(place) if isinstance(place, str) else place).uuid


@dataclass
class Once:
    client: Client
    name: str
    source: str
    framework: str | None
    replace: bool  # Whether to take the name from something that was not loaded, or was updated.
    wait: float

    def attach_or_fill(self, fill: Callable[[bool], list[NamedLease]]) -> Model:
        """`fill` commits the name, replacing a version if its argument says so."""
        _model.check_framework(self.framework)
        if not self.wait >= 0:
            raise Error("invalid", f"wait is {self.wait}; give a number of seconds")
        if (state := self._attach()) is not None:
            return state
        deadline = time.monotonic() + self.wait
        claim, held = f"{self.name[:247]}:loading", list[NamedLease]()
        try:
            while not held:
                self._try(lambda: held.append(self.client.create(claim, 1)), deadline)
            # The draft of a loader that has died can outlast its claim for a moment.
            while (state := self._attach()) is None:
                self._try(lambda: held.extend(self._fill(fill)), deadline)
        except BaseException as error:
            _model.abandon(held, error)
            raise
        release(held)
        return state

    def check_replaceable(self) -> None:
        """For the end of a long `fill`, since the name may have been updated meanwhile."""
        if not self.replace and (info := self._info()):
            self._loaded_from(info)

    def _try(self, write: Callable[[], object], deadline: float) -> None:
        """If another process is writing, this only pauses."""
        try:
            write()
            return
        except Error as error:
            if error.reason != "exists":
                raise
        if time.monotonic() >= deadline:
            raise Error("timeout", f"another process is still writing {self.name} after "
                        f"{self.wait:g} s; `rdmaregctl names` shows it")
        time.sleep(_POLL_SECONDS)

    def _info(self) -> NameInfo | None:
        return next((info for info in self.client.names(self.name) if info.name == self.name), None)

    def _loaded_from(self, info: NameInfo) -> str | None:
        """The digest of its source, if the name still is as it was loaded."""
        if info.state == "incomplete":
            return None  # An update has failed, so there is nothing to lose.
        last, source = len(info.parts) - 1, None
        if info.state == "whole" and info.parts[last].gpu is None:
            with self.client.open(self.name, version=info.instance, part=last) as lease:
                with contextlib.suppress(Error):  # It is a plain buffer, or has another format.
                    source = _model.read_index(lease).get("source")
        if isinstance(source, dict) and source.get("version") == info.version:
            return str(source.get("digest"))
        if not self.replace:
            raise Error("exists", f"the name {self.name} holds something that was not loaded from "
                        "a checkpoint, or that has been updated since; attach to it, choose "
                        "another name, or ask to replace it")
        return None

    def _attach(self) -> Model | None:
        while info := self._info():
            try:
                if self._loaded_from(info) != self.source:
                    break
                state = self.client.attach(self.name, framework=self.framework)
            except Error as error:
                latest = self._info()
                same = latest and (latest.version, latest.state) == (info.version, info.state)
                if same or error.reason not in _ENDED:
                    raise
                continue
            if (state.info.version, state.info.state) == (info.version, "whole"):
                return state
            state.release()
        return None

    def _fill(self, fill: Callable[[bool], list[NamedLease]]) -> list[NamedLease]:
        if self._info() is None:
            return fill(False)
        try:
            return fill(True)
        except Error as error:
            old = self._info() if error.reason in ("exhausted", "quota") else None
            # What was published or updated may exist nowhere else.
            if not old or old.expires_in is None or not (old.state == "incomplete"
                                                         or self._loaded_from(old)):
                raise
        # There is no room for both versions, and nobody uses the outdated one.
        self.client.remove(self.name)
        try:
            return fill(False)
        except Error as error:
            raise Error(error.reason, f"{error.message}. The outdated {self.name} was removed to "
                        "make room") from None
