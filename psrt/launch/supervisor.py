"""Runs a job's processes: relays their output and signals, and ends them together."""

import contextlib
import ctypes
import os
import selectors
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

from psrt.errors import SetupError
from psrt.launch.output import Relay, Terminal

_ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_PASSING_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2)
_REPORT_SECONDS = 3.0  # for survivors to raise their own errors, or for services to notice the job's end
TERMINATE_SECONDS = 5.0
_SIGNALLED_SECONDS = 30.0  # a handler may be writing a checkpoint
_PR_SET_PDEATHSIG = 1
_SSH_FAILED = 255
_DELIBERATE_CODES = 1, -signal.SIGTERM, 128 + signal.SIGTERM, 128 + signal.SIGINT
_prctl = ctypes.CDLL(None).prctl


@dataclass(frozen=True)
class Remote:
    """The child is ssh, whose standard input carries a request, heartbeats and signals to `psrt.launch.agent`."""

    name: str
    request: bytes
    heartbeat_seconds: float


@dataclass(frozen=True)
class Command:
    tag: str
    arguments: Sequence[str]
    environment: Mapping[str, str]
    is_service: bool = False  # a scheduler or server, which has no purpose once the workers are gone
    reads_input: bool = False
    descriptors: Sequence[int] = ()
    cpus: Collection[int] = ()
    remote: Remote | None = None
    expendable: bool = False  # the scheduler decides whether the job can go on without it
    is_scheduler: bool = False  # a server may take over, unless it has ended the job

    def ends_job_with(self, code: int) -> bool:
        return code in _DELIBERATE_CODES if self.is_scheduler else not self.expendable


class CommandError(SetupError):
    def __init__(self, message: str, exit_code: int) -> None:
        super().__init__(message)
        self.exit_code = exit_code


def cannot_run(program: str, error: OSError) -> CommandError:
    hint = (
        f"; try `python {program}`, or `psrt exec {program}` if it does not import psrt"
        if program.endswith(".py")
        else ""
    )
    code = 127 if isinstance(error, FileNotFoundError) else 126
    return CommandError(f"cannot run {program!r}: {error.strerror}{hint}", code)


def die_with_parent() -> None:
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def _prepare_child(cpus: Collection[int]) -> None:
    die_with_parent()
    if cpus:
        with contextlib.suppress(OSError):  # the cpuset may have shrunk, or a sandbox may forbid the call
            os.sched_setaffinity(0, cpus)


def supervise(commands: Sequence[Command]) -> int:
    """Returns 0, or the exit code of the child that caused the failure, as a shell would report it."""
    supervisor = _Supervisor()
    with supervisor.signals_caught():
        try:
            for command in commands:
                supervisor.start(command)
            return supervisor.run()
        finally:
            supervisor.clean_up()


def _describe_failure(code: int, command: Command) -> str:
    name = command.remote.name if command.remote else command.tag
    if command.remote and code == _SSH_FAILED:
        return f"{name} exited with code {code}, as ssh does when it loses a connection or cannot log in unprompted"
    if code > 0:
        return f"{name} exited with code {code}"
    return f"{name} was killed by signal {-code} ({signal.strsignal(-code)})"


class _Supervisor:
    def __init__(self) -> None:
        self._selector = selectors.DefaultSelector()
        self._terminal = Terminal()
        self._relays: list[Relay] = []
        self._running: dict[subprocess.Popen[bytes], Command] = {}
        self._failures: list[tuple[int, Command]] = []
        self._escalation: list[tuple[float, signal.Signals]] = []
        self._stopping = False  # once true, exits are this process's doing and say nothing about the job
        self._interrupted = False
        self._heartbeat_at: float | None = None

    @contextlib.contextmanager
    def signals_caught(self) -> Iterator[None]:
        self._signals, writer = socket.socketpair()
        with self._signals, writer, self._selector:
            writer.setblocking(False)
            self._selector.register(self._signals, selectors.EVENT_READ)
            # nohup has SIGHUP ignored, and must keep it so.
            wanted = [n for n in _ENDING_SIGNALS if n != signal.SIGHUP or signal.getsignal(n) != signal.SIG_IGN]
            handlers = {n: signal.signal(n, lambda *_: None) for n in (*wanted, *_PASSING_SIGNALS, signal.SIGCHLD)}
            descriptor = signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False)
            try:
                yield
            finally:
                signal.set_wakeup_fd(descriptor)
                for number, handler in handlers.items():
                    signal.signal(number, handler)

    def start(self, command: Command) -> None:
        try:
            child = subprocess.Popen(
                command.arguments,
                env={"PYTHONUNBUFFERED": "1", **command.environment},
                stdin=subprocess.PIPE if command.remote else None if command.reads_input else subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                pass_fds=command.descriptors,
                start_new_session=True,  # so that a signal reaches each child's own children, once
                preexec_fn=lambda: _prepare_child(command.cpus),
            )
        except OSError as error:
            raise cannot_run(command.arguments[0], error) from None
        for descriptor in command.descriptors:
            os.close(descriptor)
        self._running[child] = command
        if command.remote and child.stdin:
            _send(child, command.remote.request)
            os.set_blocking(child.stdin.fileno(), False)
            self._heartbeat_at = time.monotonic()
        for pipe, destination in ((child.stdout, sys.stdout), (child.stderr, sys.stderr)):
            assert pipe is not None
            self._relays.append(Relay(self._terminal, command.tag, destination.fileno()))
            self._selector.register(pipe, selectors.EVENT_READ, self._relays[-1])

    def run(self) -> int:
        while self._running:
            moments = [relay.flush_at for relay in self._relays if relay.flush_at]
            moments += [moment for moment, _ in self._escalation[:1]]
            moments += [self._heartbeat_at] if self._heartbeat_at else []
            self._pump(max(0.0, min(moments) - time.monotonic()) if moments else None)
            self._reap()
            if self._heartbeat_at and time.monotonic() >= self._heartbeat_at:
                self._send_heartbeats()
            if self._escalation and time.monotonic() >= self._escalation[0][0]:
                self._stopping = not self._interrupted
                self._signal_all(self._escalation.pop(0)[1])
        self._drain()
        if not self._failures:
            return 0
        # Survivors of a failure exit with 1, sometimes before its cause has finished exiting.
        code, command = min(self._failures, key=lambda failure: (failure[0] == 1, failure[1].is_service))
        if not self._interrupted:
            # Among failures that all have code 1 the cause is unknown. Local ones have spoken for themselves.
            unexplained = [failure for failure in self._failures if failure[1].remote]
            for failure in unexplained if code == 1 else [(code, command)]:
                print(f"psrt: {_describe_failure(*failure)}", file=sys.stderr)
        return code if code > 0 else 128 - code

    def _send_heartbeats(self) -> None:
        self._heartbeat_at = None
        for child, command in self._running.items():
            if command.remote:
                _send(child, b"\0")
                self._heartbeat_at = time.monotonic() + command.remote.heartbeat_seconds

    def _pump(self, seconds: float | None) -> bool:
        events = self._selector.select(seconds)
        for key, _ in events:
            if key.data is None:
                for number in self._signals.recv(256):
                    self._on_signal(signal.Signals(number))
            elif data := os.read(key.fd, 1 << 16):
                key.data.feed(data, time.monotonic())
            else:
                key.data.flush()
                self._selector.unregister(key.fileobj).fileobj.close()  # type: ignore[union-attr]
        for relay in self._relays:
            if relay.flush_at and time.monotonic() >= relay.flush_at:
                relay.flush()
        return bool(events)

    def _drain(self) -> None:
        # Bounded, since a daemon that a child left behind may hold a pipe open.
        deadline = time.monotonic() + 1
        while self._pump(0) and time.monotonic() < deadline:
            pass
        for relay in self._relays:
            relay.flush()
        self._terminal.finish_line()

    def _on_signal(self, number: signal.Signals) -> None:
        if number == signal.SIGCHLD:
            return
        if self._interrupted and number == signal.SIGINT:
            return self._signal_all(signal.SIGKILL)
        # Services stay up while workers run, so that a handler can still use the job to save its state.
        workers = [child for child, command in self._running.items() if not command.is_service]
        for child in workers or (list(self._running) if number in _ENDING_SIGNALS else []):
            _pass_signal(child, number)
        if number in _ENDING_SIGNALS and not self._interrupted:
            self._interrupted = True
            self._escalation = [(time.monotonic() + _SIGNALLED_SECONDS, signal.SIGKILL)]

    def _reap(self) -> None:
        for child, command in list(self._running.items()):
            # Left unreaped for now, so that its process group's id cannot pass to a stranger.
            if os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is None:
                continue
            _signal_group(child, signal.SIGKILL)
            code = child.wait()
            del self._running[child]
            if child.stdin:
                child.stdin.close()
            if code and not self._stopping and not (self._interrupted and command.is_service):
                self._failures.append((code, command))
            if not (code or command.is_service or self._interrupted):
                self._forgive()
            # The job may have gone on without a worker that is frozen, and will never exit by itself.
            only_services = all(o.is_service or (o.expendable and _is_stopped(c)) for c, o in self._running.items())
            if only_services or (code and not self._interrupted and command.ends_job_with(code)):
                self._wind_down()

    def _forgive(self) -> None:
        """A worker has finished, so the job outlived the expendable children that failed before."""
        for failure in [failure for failure in self._failures if not failure[1].ends_job_with(failure[0])]:
            print(f"psrt: {_describe_failure(*failure)}; the job went on without it", file=sys.stderr)
            self._failures.remove(failure)

    def _wind_down(self) -> None:
        soon = time.monotonic() + _REPORT_SECONDS
        if not self._escalation or (self._interrupted and self._escalation[0][0] > soon):
            self._escalation = [(soon, signal.SIGTERM), (soon + TERMINATE_SECONDS, signal.SIGKILL)]

    def _signal_all(self, number: signal.Signals) -> None:
        for child in self._running:
            _pass_signal(child, number)

    def clean_up(self) -> None:
        self._signal_all(signal.SIGKILL)
        for child in self._running:
            child.wait()


def _is_stopped(child: "subprocess.Popen[bytes]") -> bool:
    state = os.waitid(os.P_PID, child.pid, os.WSTOPPED | os.WEXITED | os.WNOHANG | os.WNOWAIT)
    return state is not None and state.si_code == os.CLD_STOPPED


def _send(child: "subprocess.Popen[bytes]", data: bytes) -> None:
    with contextlib.suppress(OSError):  # ssh has exited or is stuck, and its exit will say why
        while data and child.stdin:
            data = data[os.write(child.stdin.fileno(), data) :]


def _pass_signal(child: "subprocess.Popen[bytes]", number: signal.Signals) -> None:
    _send(child, bytes([number]))
    if not child.stdin or number == signal.SIGKILL:
        _signal_group(child, number)


def _signal_group(child: "subprocess.Popen[bytes]", number: signal.Signals) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(child.pid, number)
