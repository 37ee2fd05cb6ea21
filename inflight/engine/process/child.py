"""A process that never outlives its parent. A fresh interpreter runs it, so the user's script is not imported again."""

import os
import signal
import socket
import subprocess
import sys
import threading
import time

GRACE_SECONDS = 2  # to finish a step and the step log once the parent has gone


def spawn(module: str) -> "tuple[subprocess.Popen[bytes], socket.socket]":
    """Run a module that calls `join_parent`, which gives it the socket's other end."""
    ours, theirs = socket.socketpair()
    with theirs:
        child = subprocess.Popen(
            [sys.executable, "-P", "-m", module, str(theirs.fileno())],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(each or "." for each in sys.path)},
            stdin=subprocess.PIPE,
            pass_fds=[theirs.fileno()],
            process_group=0,  # Ctrl-C is for the frontend, which drains first
        )
    return child, ours


def join_parent() -> socket.socket:
    threading.Thread(target=_leave_with_parent, daemon=True).start()
    return parent_socket()


def parent_socket() -> socket.socket:
    """For a child that leaves when this closes."""
    # systemd sends SIGTERM to every process of a service. The frontend drains first, and needs its children for that.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    return socket.socket(fileno=int(sys.argv[1]))


def _leave_with_parent() -> None:
    """Standard input closes when the parent ends, however it ends, and even while the model loads."""
    os.read(sys.stdin.fileno(), 1)
    time.sleep(GRACE_SECONDS)
    os._exit(1)
