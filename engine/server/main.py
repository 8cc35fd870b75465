"""The front process: starts a core, serves clients, and ends cleanly."""

import asyncio
import contextlib
import math
import resource
import signal
import socket
from collections.abc import Coroutine, Iterator
from typing import Any

from engine.core.messages import Level, Ready
from engine.release.deployment import Setup
from engine.server import protocol
from engine.server.access import API_KEY, Keys, Listeners, Role, is_loopback, too_many_connections
from engine.server.connection import Connection
from engine.server.deployed import deployed
from engine.server.generation import Generator
from engine.server.http import control
from engine.server.http.gateway import Gateway
from engine.server.http.router import APIS, Router
from engine.server.log import Logging, capturing
from engine.server.request_log import RequestLog
from engine.server.sockets import SocketChannel, listening
from engine.server.stdio import StdioChannel
from engine.text.errors import RequestError
from engine.workers import ENDING_SIGNALS
from graphs.bundle.source import Bundle
from graphs.errors import UserError, warn

_FLUSH_SECONDS = 2  # for last lines to reach clients
_OPENABLE = {"0.0.0.0": "127.0.0.1", "[::]": "[::1]"}  # a browser will not open a wildcard
Bound = dict[str, tuple[socket.socket, str]]


@contextlib.contextmanager
def binding(config: Listeners) -> Iterator[Bound]:
    """Each address's socket and true name, by what comes before that name in a URL."""
    if config.http and ":" not in config.http:
        raise UserError(f"--http takes HOST:PORT, such as 127.0.0.1:8000, not {config.http!r}")
    if config.cors_origins and not config.http:
        raise UserError("--cors-origin needs --http HOST:PORT")
    with contextlib.ExitStack() as stack:
        addresses = {"": config.socket, "http://": config.http}
        yield {kind: stack.enter_context(listening(at)) for kind, at in addresses.items() if at}


async def serve(bundle: Bundle, setup: Setup, config: Listeners, logging: Logging) -> None:
    async with contextlib.AsyncExitStack() as stack:
        log = stack.enter_context(capturing(logging))
        bound = stack.enter_context(binding(config))
        _allow_descriptors(2 * config.max_connections)
        starting = deployed(bundle, setup, log, bool(bound), config.served_model_name)
        generator, ready = await stack.enter_async_context(starting)
        requests = RequestLog(generator, log)
        work = [_serve_at(kind, at[0], generator, config, requests) for kind, at in bound.items()]
        work = [*(work or [_serve_stdio(generator, requests)]), requests.summarize()]
        tasks = [asyncio.create_task(one) for one in work]
        ending = asyncio.create_task(_until_stopped(_watch_signals(), generator, config))
        log.message(_ready_line(generator, ready, setup, bound))
        _warn_of_state(setup)
        for listener, at in bound.values():
            _warn_if_exposed(listener, at, config.keys)
        if "*" in config.cors_origins and not config.keys.api:
            warn(f"any page open in a browser that reaches us can use the model; set {API_KEY}")
        await _run(tasks, ending, generator)


def _ready_line(generator: Generator, ready: Ready, setup: Setup, bound: Bound) -> str:
    where = " and ".join(kind + at for kind, (_, at) in bound.items()) or "stdin"
    backend = generator.jobs.bundle.manifest.source.backend
    line = (
        f"ready on {where}: {generator.model_name}, {backend}, "
        f"policy {setup.state.active.version.policy}, {ready.promise}, "
        f"{ready.kv_tokens} KV tokens, gaps up to {math.ceil(ready.max_gap_ms)} ms"
    )
    if not (http := bound.get("http://")):
        return line
    host, _, port = http[1].rpartition(":")
    return f"{line}; dashboard at http://{_OPENABLE.get(host, host)}:{port}/dashboard"


def _warn_of_state(setup: Setup) -> None:
    active = setup.state.active
    if active.version.id != setup.state.origin:
        warn(f"serving {active.version.path}, as the journal left it")
    if active.level != Level.ENABLED:
        why = setup.cause.detail or "as the journal left it"
        warn(f"speculation is off ({why}); `engine ctl speculation on` turns it on")


async def _run(tasks: list["asyncio.Task[None]"], ending: Any, generator: Generator) -> None:
    core = generator.core
    done, _ = await asyncio.wait([*tasks, ending, core.lost], return_when=asyncio.FIRST_COMPLETED)
    lost = core.lost.result() if core.lost.done() else None
    generator.fail_all(RequestError("core_died", lost) if lost else _stopping())
    for task in (*tasks, ending):
        task.cancel()
    await asyncio.gather(*tasks, ending, return_exceptions=True)
    for task in done:
        task.result()
    if lost:
        raise UserError(lost)


def _stopping() -> RequestError:
    return RequestError("shutdown", "the server is stopping")


def _watch_signals() -> "asyncio.Queue[int]":
    received: asyncio.Queue[int] = asyncio.Queue()
    for number in ENDING_SIGNALS:
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            asyncio.get_running_loop().add_signal_handler(number, received.put_nowait, number)
    return received


async def _until_stopped(
    signals: "asyncio.Queue[int]", generator: Generator, config: Listeners
) -> None:
    """After SIGTERM or SIGHUP, what is running may finish. SIGINT waits for nothing."""
    if (first := await signals.get()) != signal.SIGINT:
        generator.refusal = _stopping()
        ends = [asyncio.create_task(one) for one in (generator.drained(), _hurry(signals, first))]
        await asyncio.wait(ends, timeout=config.drain_seconds, return_when=asyncio.FIRST_COMPLETED)


async def _hurry(signals: "asyncio.Queue[int]", first: int) -> None:
    """Returns at SIGINT or a second SIGTERM. A SIGHUP often comes along with another signal."""
    seen = {first}
    while (number := await signals.get()) != signal.SIGINT:
        if number == signal.SIGTERM and number in seen:
            return
        seen.add(number)


def _serve_at(
    kind: str, listener: socket.socket, generator: Generator, config: Listeners, log: RequestLog
) -> Coroutine[Any, Any, None]:
    if not kind:
        return _serve_socket(listener, generator, config, log)
    from engine.server.http.listener import serve_http  # aiohttp is slow to import

    apis = (*APIS, control.routes)
    router = Router(generator, config.keys, _is_private(listener), apis, config.cors_origins)
    return serve_http(listener, Gateway(router, log), config.max_connections)


async def _serve_stdio(generator: Generator, log: RequestLog) -> None:
    channel = StdioChannel()
    try:
        await Connection(generator, log, channel, Role.OPERATOR).run()
        await channel.drain(allowed=0)
    except asyncio.CancelledError:
        await asyncio.wait_for(channel.drain(allowed=0), _FLUSH_SECONDS)
        raise
    if channel.error is not None and not isinstance(channel.error, BrokenPipeError):
        raise UserError(f"cannot write to standard output: {channel.error.strerror}")


async def _serve_socket(
    listener: socket.socket, generator: Generator, config: Listeners, log: RequestLog
) -> None:
    keys = None if listener.family == socket.AF_UNIX else config.keys
    role = Role.OPERATOR if keys is None else keys.anonymous_role(_is_private(listener))
    writers: set[asyncio.StreamWriter] = set()

    async def serve_client(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        channel = SocketChannel(reader, writer)
        if len(writers) >= config.max_connections:
            refusal = too_many_connections(config.max_connections)
            log.write({"client": channel.client}, error=refusal)
            writer.write(protocol.error_line(protocol.address(None), refusal))
            writer.close()
            return
        writers.add(writer)
        # Cancellation here means that the process is ending, which asyncio would log as a fault.
        with contextlib.suppress(asyncio.CancelledError, OSError):
            try:
                if await Connection(generator, log, channel, role, keys).run():
                    writer.close()
                    await writer.wait_closed()
            finally:
                writer.transport.abort()
                writers.remove(writer)

    server = await asyncio.start_server(serve_client, sock=listener, backlog=1024)
    try:
        await asyncio.Event().wait()
    finally:
        server.close()
        for writer in writers:
            writer.close()
        if writers:
            flushed = asyncio.gather(*(w.wait_closed() for w in writers), return_exceptions=True)
            await asyncio.wait([flushed], timeout=_FLUSH_SECONDS)


def _warn_if_exposed(listener: socket.socket, address: str, keys: Keys) -> None:
    if not (keys.api or _is_private(listener)):
        warn(f"anyone who can reach {address} can use the model; set {API_KEY}")


def _is_private(listener: socket.socket) -> bool:
    return listener.family == socket.AF_UNIX or is_loopback(listener.getsockname()[0])


def _allow_descriptors(clients: int) -> None:
    """The usual soft limit is 1,024, at which accepting would fail with no word to the client."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, clients + 4096)), hard))
