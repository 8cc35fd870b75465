"""Work in a forked process, which shares its parent's memory and can be stopped in mid-launch."""

import contextlib
import os
import signal
import traceback
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from graphs import host

FAILED = 1
# It is given what tells whether it was paused since it last asked, and returns its exit status.
Work = Callable[[Callable[[], bool]], int]


class PausableChild:
    """It begins paused, and ends with its parent."""

    def __init__(self, work: Work) -> None:
        parent = os.getpid()
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            self.pid = (
                os.fork()
            )  # our only other threads are a device's, which the child never uses
        if not self.pid:
            _run(work, parent)
        self.paused = True
        self._status: int | None = None
        self._wait(os.WUNTRACED)

    def pause(self) -> None:
        self._signal(signal.SIGSTOP)
        self.paused = True

    def resume(self) -> None:
        self._signal(signal.SIGCONT)
        self.paused = False

    def kill(self) -> None:
        self._signal(signal.SIGKILL)
        self._wait(0)

    def poll(self) -> int | None:
        """Its exit status, once it has ended."""
        return self._wait(os.WNOHANG)

    def _signal(self, number: int) -> None:
        if self._status is None:
            os.kill(self.pid, number)

    def _wait(self, options: int) -> int | None:
        if self._status is None:
            pid, status = os.waitpid(self.pid, options)
            if pid and not os.WIFSTOPPED(status):
                self._status = os.waitstatus_to_exitcode(status)
        return self._status


def _run(work: Work, parent: int) -> NoReturn:
    status = FAILED
    try:
        host.die_with_parent()
        os.setpgid(0, 0)  # a shell's `fg` continues a whole group, and only the parent may do that
        os.closerange(3, os.sysconf("SC_OPEN_MAX"))
        with contextlib.suppress(OSError):  # if memory runs out, this is what the system should end
            Path("/proc/self/oom_score_adj").write_text("1000")
        # Blocked, it still continues the process, and then stays pending as a sign of that.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCONT])
        if os.getppid() == parent:
            signal.raise_signal(signal.SIGSTOP)
            status = work(lambda: signal.sigtimedwait([signal.SIGCONT], 0) is not None)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)
