"""Starts and controls worker processes, which are new interpreters or forks of a fork server."""

import ctypes
import importlib.util
import json
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from multiprocessing.reduction import send_handle
from typing import Any

from jaxbench.engine.budget import Budget, BudgetExceededError
from jaxbench.errors import UsageError
from jaxbench.protocol import Channel, Fault, FaultKind, Fork, Forked, Message
from jaxbench.sides.launch import LaunchConfig
from jaxbench.sides.side import Side, resolve_interpreter
from jaxbench.sides.targets import PACKAGE_DIRECTORY
from jaxbench.system import clock, reaper

DEFAULT_TIMEOUT_SECONDS = 120  # also the minimum for starting a worker and loading a bench file
PR_SET_CHILD_SUBREAPER = 36
_FORK_LOCK = threading.Lock()  # the subreaper attribute applies to the whole process
_EXTERNAL_SIGNALS = (signal.SIGKILL, signal.SIGTERM, signal.SIGHUP)


class Worker:
    """A child process that serves requests.

    It has its own process group, so that only the parent receives Ctrl-C.
    """

    def __init__(self, pid: int, parent_socket: socket.socket, cores: Sequence[int]) -> None:
        self.pid, self.channel, self.cores = pid, Channel(parent_socket.detach()), cores
        self._exit_code: int | None = None
        # The (start, end) times of each period in which another worker held the timing lock.
        self.suspensions: list[tuple[float, float]] = []
        self.suspended_at = 0.0  # the start time of the current suspension; 0 if none
        # The worker exits when the parent exits, but the reaper must kill the worker's children.
        reaper.register_group(pid)

    @property
    def is_alive(self) -> bool:
        return self._exit_code is None

    def send_request(self, variant_index: int, request: Message) -> None:
        with suppress(OSError):  # the next `receive_reply` reports how the process ended
            self.channel.send([variant_index, request])

    def receive_reply(self, timeout: float, budget: Budget) -> Any:
        """Return the reply, or a `Fault` if the process crashed, was killed or timed out.

        Suspended time does not count toward `timeout`. Raise BudgetExceededError if `budget`
        expires first.
        """
        start_time, suspension_count = clock.read_time(), len(self.suspensions)
        # Poll the process too: a forked child of the benchmark can keep the channel open after the
        # worker has exited.
        while not self.channel.closed and (remaining_seconds := budget.get_remaining_seconds()) > 0:
            if self.channel.poll(min(0.1, remaining_seconds, timeout)):
                with suppress(EOFError, OSError):
                    return self.channel.recv()
                self.shutdown()
            elif self._has_exited():
                self.kill()
            elif (
                not self.suspended_at
                and clock.read_time() - start_time
                >= timeout + self._sum_suspended_seconds(suspension_count)
            ):
                self.kill()
                message = f"timed out after {timeout:g} s (--timeout sets the limit)"
                return Fault("timed_out", message, cause="timeout", ends_process=True)
        if self._exit_code is None:
            raise BudgetExceededError(clock.read_time() - start_time)
        kind: FaultKind = "killed" if -self._exit_code in _EXTERNAL_SIGNALS else "crashed"
        cause = f"exited with status {self._exit_code}"
        if self._exit_code < 0:
            cause = f"died of {signal.Signals(-self._exit_code).name}"
        hint = " (out of memory?)" if -self._exit_code == signal.SIGKILL else ""
        return Fault(kind, f"the process {cause}{hint}", cause=cause, ends_process=True)

    def _sum_suspended_seconds(self, start_index: int) -> float:
        """Return the total duration of `self.suspensions[start_index:]`."""
        return sum(end - start for start, end in self.suspensions[start_index:])

    def send_signal(self, signal_number: int) -> None:
        """Send `signal_number` to the worker's process group."""
        with suppress(ProcessLookupError, PermissionError):
            if self._exit_code is None:  # the PID of a reaped process may have been reused
                os.killpg(self.pid, signal_number)

    def shutdown(self) -> None:
        """Close the channel, wait up to 5 seconds for the worker to exit, and then kill it.

        The wait lets the bench file run the code that follows its `main()`.
        """
        self.channel.close()
        deadline = clock.read_time() + 5
        while not self._has_exited() and clock.read_time() < deadline:
            time.sleep(0.002)
        self.kill()

    def kill(self) -> None:
        self.send_signal(signal.SIGKILL)
        self.channel.close()
        if self._exit_code is None:
            self._exit_code = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        reaper.unregister_group(self.pid)

    def _has_exited(self) -> bool:
        if self._exit_code is None and (wait_result := os.waitpid(self.pid, os.WNOHANG))[0]:
            self.send_signal(signal.SIGKILL)  # kill the worker's remaining children
            self._exit_code = os.waitstatus_to_exitcode(wait_result[1])
        return self._exit_code is not None


def spawn_worker(launch_config: LaunchConfig) -> Worker:
    """Start a worker in a new interpreter, and return it.

    The worker imports jaxbench, threadpoolctl and pynvml from the parent's paths, because its own
    environment may lack them.
    """
    python, environment = launch_config.interpreter
    specs = filter(None, map(importlib.util.find_spec, ("threadpoolctl", "pynvml")))
    module_files = {"jaxbench": str(PACKAGE_DIRECTORY / "__init__.py")} | {
        spec.name: spec.origin for spec in specs
    }
    parent_socket, child_socket = socket.socketpair()
    socket_descriptor = max(child_socket.fileno(), launch_config.log_descriptor) + 1
    file_actions: list[Any] = [
        (os.POSIX_SPAWN_DUP2, launch_config.log_descriptor, stream) for stream in (1, 2)
    ]
    file_actions.append((os.POSIX_SPAWN_DUP2, child_socket.fileno(), socket_descriptor))
    file_actions.append((os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0))
    boot_script = str(PACKAGE_DIRECTORY / "worker" / "boot.py")
    command = [
        python,
        boot_script,
        json.dumps([socket_descriptor, launch_config.cores, module_files]),
    ]
    with parent_socket, child_socket:
        try:
            pid = os.posix_spawn(
                python, command, environment, file_actions=file_actions, setpgroup=0
            )
        except OSError as error:
            raise UsageError(
                f"cannot start {python}: {error.strerror}; check the path of the interpreter"
            ) from None
        return Worker(pid, parent_socket, launch_config.cores)


class ForkServer:
    """A process that has imported JAX, and forks workers so that they start quickly.

    Forked workers inherit the server's memory layout and hash seed, which affect their speed. A
    comparison is therefore unbiased only if all variants are forked from the same server.
    """

    def __init__(
        self, base_config: LaunchConfig, sides: Sequence[Side], has_build_step: bool
    ) -> None:
        """Start the server process, if all `sides` can use one interpreter.

        No server is started outside Linux, if `has_build_step` is set, if a side installs packages,
        or if the sides differ in their interpreter or environment variables.
        """
        first_side = sides[0]
        side_environments = [(side.python, side.env, side.unset) for side in sides]
        has_same_environment = all(
            environment == side_environments[0] for environment in side_environments
        )
        can_fork = (
            has_same_environment and not has_build_step and not any(side.pip for side in sides)
        )
        self._launch_config = replace(
            base_config, side=first_side, python=resolve_interpreter(first_side)
        )
        self._server = (
            spawn_worker(self._launch_config) if can_fork and sys.platform == "linux" else None
        )
        self._preload_modules: list[str] = []
        self._may_preload = True

    def set_preload_modules(self, modules: list[str]) -> None:
        """Make the server import the installed `modules` before the next fork.

        This has no effect if an earlier fork failed after preloading.
        """
        self._preload_modules = modules if self._may_preload else []

    def fork_worker(self, launch_config: LaunchConfig, budget: Budget) -> Worker:
        """Fork a worker, and return it.

        If a fork fails after preloading, restart the server and retry without preloading. If there
        is no server or any other fork fails, start a new interpreter with `launch_config`.
        """
        with _FORK_LOCK:
            while self._server:
                parent_socket, child_socket = socket.socketpair()
                with parent_socket, child_socket, _enable_subreaper():
                    self._server.send_request(0, Fork(self._preload_modules))
                    with suppress(OSError):
                        send_handle(self._server.channel, child_socket.fileno(), self._server.pid)
                    reply = self._server.receive_reply(DEFAULT_TIMEOUT_SECONDS, budget)
                    has_preloaded, self._preload_modules = bool(self._preload_modules), []
                    if isinstance(reply, Forked):
                        worker = Worker(reply.pid, parent_socket, self._launch_config.cores)
                        if reply.is_usable:
                            return worker
                        worker.kill()
                self.close()
                if has_preloaded:  # a preloaded module may be the cause, so retry without preloads
                    self._server, self._may_preload = spawn_worker(self._launch_config), False
        return spawn_worker(launch_config)

    def close(self) -> None:
        if self._server:
            self._server.kill()
        self._server = None


@contextmanager
def _enable_subreaper() -> Iterator[None]:
    """Make this process the parent of its orphaned descendants until the context exits."""
    prctl = ctypes.CDLL(None).prctl
    prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    try:
        yield
    finally:
        prctl(PR_SET_CHILD_SUBREAPER, 0, 0, 0, 0)
