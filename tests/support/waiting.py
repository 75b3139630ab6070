"""Waiting for conditions instead of for time."""

import time

# Seconds. Generous, as it is only ever reached by a failing test.
DEADLINE = 120


def wait_until(condition, what=None, timeout=DEADLINE):
    """Returns the first true result of `condition()`.

    `what` describes it for the failure message: a string, or a function that makes one.
    """
    deadline = time.monotonic() + timeout
    pause = 0.002
    while not (result := condition()):
        if time.monotonic() > deadline:
            what = what() if callable(what) else what
            raise AssertionError(f"waited {timeout} s for {what or condition}")
        time.sleep(pause)
        pause = min(pause * 2, 0.2)
    return result
