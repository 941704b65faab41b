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
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from psrt.errors import SetupError
from psrt.launch.output import Relay, Terminal

_ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_PASSING_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2)
_REPORT_SECONDS = 3.0  # for survivors to raise their own errors, or for services to notice the job's end
_TERMINATE_SECONDS = 5.0
_SIGNALLED_SECONDS = 30.0  # a handler may be writing a checkpoint
_PR_SET_PDEATHSIG = 1


@dataclass(frozen=True)
class Command:
    tag: str
    arguments: Sequence[str]
    environment: Mapping[str, str]
    is_service: bool = False  # a scheduler or server, which has no purpose once the workers are gone
    reads_input: bool = False
    descriptors: Sequence[int] = ()


class CommandError(SetupError):
    def __init__(self, message: str, exit_code: int) -> None:
        super().__init__(message)
        self.exit_code = exit_code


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


def _describe_exit(code: int) -> str:
    return f"exited with code {code}" if code > 0 else f"was killed by signal {-code} ({signal.strsignal(-code)})"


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
        self._prctl = ctypes.CDLL(None).prctl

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
                stdin=None if command.reads_input else subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                pass_fds=command.descriptors,
                start_new_session=True,  # so that a signal reaches each child's own children, once
                preexec_fn=lambda: self._prctl(_PR_SET_PDEATHSIG, signal.SIGKILL),
            )
        except OSError as error:
            program = command.arguments[0]
            hint = f"; try `python {program}`" if program.endswith(".py") else ""
            code = 127 if isinstance(error, FileNotFoundError) else 126
            raise CommandError(f"cannot run {program!r}: {error.strerror}{hint}", code) from None
        for descriptor in command.descriptors:
            os.close(descriptor)
        self._running[child] = command
        for pipe, destination in ((child.stdout, sys.stdout), (child.stderr, sys.stderr)):
            assert pipe is not None
            self._relays.append(Relay(self._terminal, command.tag, destination.fileno()))
            self._selector.register(pipe, selectors.EVENT_READ, self._relays[-1])

    def run(self) -> int:
        while self._running:
            moments = [relay.flush_at for relay in self._relays if relay.flush_at]
            moments += [moment for moment, _ in self._escalation[:1]]
            self._pump(max(0.0, min(moments) - time.monotonic()) if moments else None)
            self._reap()
            if self._escalation and time.monotonic() >= self._escalation[0][0]:
                self._stopping = not self._interrupted
                self._signal_all(self._escalation.pop(0)[1])
        self._drain()
        if not self._failures:
            return 0
        # Survivors of a failure exit with 1, sometimes before its cause has finished exiting.
        code, command = min(self._failures, key=lambda failure: (failure[0] == 1, failure[1].is_service))
        if not self._interrupted and code != 1:
            print(f"psrt: {command.tag} {_describe_exit(code)}", file=sys.stderr)
        return code if code > 0 else 128 - code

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
        if number in _ENDING_SIGNALS and self._interrupted and number == signal.SIGINT:
            return self._signal_all(signal.SIGKILL)
        # Services stay up while workers run, so that a handler can still use the job to save its state.
        workers = [child for child, command in self._running.items() if not command.is_service]
        for child in workers or (list(self._running) if number in _ENDING_SIGNALS else []):
            _signal_group(child, number)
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
            if code and not self._stopping and not (self._interrupted and command.is_service):
                self._failures.append((code, command))
            only_services = all(other.is_service for other in self._running.values())
            if only_services or (code and not self._interrupted):
                self._wind_down()

    def _wind_down(self) -> None:
        soon = time.monotonic() + _REPORT_SECONDS
        if not self._escalation or (self._interrupted and self._escalation[0][0] > soon):
            self._escalation = [(soon, signal.SIGTERM), (soon + _TERMINATE_SECONDS, signal.SIGKILL)]

    def _signal_all(self, number: signal.Signals) -> None:
        for child in self._running:
            _signal_group(child, number)

    def clean_up(self) -> None:
        self._signal_all(signal.SIGKILL)
        for child in self._running:
            child.wait()


def _signal_group(child: "subprocess.Popen[bytes]", number: signal.Signals) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(child.pid, number)
