"""Offers memory to peers. With --follow it stays, and recovers when the daemon restarts."""

import select
import sys
import time

import rdmareg


def show(lease: rdmareg.Lease) -> None:
    print(f"{lease.length} bytes at {lease.address:#x} with rkey {lease.rkey:#x}", flush=True)


def reconnect(client: rdmareg.Client) -> None:
    while True:
        try:
            return client.reconnect()
        except rdmareg.Error as error:
            if error.reason != "unavailable":
                raise
            time.sleep(0.1)


def main() -> None:
    with rdmareg.connect() as client:
        lease = client.allocate(1 << 20, access="r", label="example")
        lease.memory[:5] = b"hello"
        show(lease)

        while "--follow" in sys.argv:
            select.select([client], [], [])
            if any(event.kind == "disconnected" for event in client.process_events()):
                reconnect(client)
                show(lease)


if __name__ == "__main__":
    try:
        main()
    except rdmareg.Error as error:
        sys.exit(str(error))
