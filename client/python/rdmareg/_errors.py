from __future__ import annotations


class Error(Exception):
    """Any failure of rdmareg.

    `reason` is a stable lower-case name for programs, such as "quota" or "stale". `message` gives
    a person the cause and the remedy.
    """

    __module__ = "rdmareg"

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(reason, message)
        self.reason = reason
        self.message = message

    def __str__(self) -> str:
        return f"{self.message} [{self.reason}]"
