"""A program that serves one function, which writes to a log and waits for a file."""

import sys
import time
from pathlib import Path

from turngate.client import Client, ToolContext


def refund(log: str, wait_for: str, context: ToolContext) -> str:
    with Path(log).open("a") as file:
        file.write(f"{context.idempotency_key}\n")
    while not Path(wait_for).exists():
        time.sleep(0.01)
    return "refunded"


if __name__ == "__main__":
    with Client() as client:
        client.serve([refund], lease_seconds=float(sys.argv[1]))
