"""Reading this process's rank and the world size, and starting local workers. Nothing here imports torch."""

import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Sequence

_GRACE_SECONDS = 5


def worker_count() -> int:
    return int(os.environ.get("WORLD_SIZE", 1)) if "RANK" in os.environ else 1


def is_follower() -> bool:
    return worker_count() > 1 and os.environ["RANK"] != "0"


def run_workers(count: int, arguments: Sequence[str]) -> int:
    """Run this program `count` times, with the variables that torchrun would set. Returns the job's exit status."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    shared = {"OMP_NUM_THREADS": str(max(1, (os.cpu_count() or 1) // count))} | dict(os.environ)
    shared |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": str(count)}
    package_home = os.path.dirname(sys.modules["compress"].__path__[0])  # noqa: PTH120
    code = f"import sys; sys.path.insert(0, {package_home!r}); from compress.cli import main; sys.exit(main())"
    workers = [
        subprocess.Popen(
            [sys.executable, "-c", code, *arguments], env=shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)}
        )
        for rank in range(count)
    ]
    try:
        return _supervise(workers)
    finally:
        for worker in workers:
            worker.kill()
            worker.wait()


def _supervise(workers: list[subprocess.Popen[bytes]]) -> int:
    deadline = None
    while None in (statuses := [worker.poll() for worker in workers]):
        try:
            time.sleep(0.05)
        except KeyboardInterrupt:
            # On Windows, Ctrl-C has reached them already, and SIGTERM would kill them unsaved.
            if sys.platform != "win32":
                for worker in workers:
                    worker.send_signal(signal.SIGTERM)  # they save, and stop together
        # After a failure, the other workers get a grace period to report their errors. One that hangs is killed.
        if deadline is None and any(status not in (None, 0, 130) for status in statuses):
            deadline = time.monotonic() + _GRACE_SECONDS
        if deadline is not None and time.monotonic() > deadline:
            break
    for rank, status in enumerate(statuses):
        if status is not None and status < 0:
            print(f"error: worker {rank} was killed by signal {-status}.", file=sys.stderr)
    failures = [status for status in statuses if status]
    return 0 if not failures else failures[0] if failures[0] > 0 else 1
