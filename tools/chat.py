"""`engine serve` at a terminal: a chat that remembers."""

import contextlib
import re

import click
from msgspec.structs import asdict

from engine import Completion, Engine, RequestError
from engine.core.messages import Start
from graphs.bundle.source import Bundle

_HELP = """\
/clear        forget the conversation
/system TEXT  set the system message, and forget the conversation
/exit         leave, as does Ctrl-D
Ctrl-C stops an answer. End a line with \\ to go on to another."""
# A model can be made to write anything, and a terminal obeys what it is sent.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def chat(bundle: Bundle, start: Start) -> None:
    options = {
        name: getattr(start, name) for name in ("policy", "proposer", "kv_tokens", "threads")
    }
    with Engine(bundle, **options, **asdict(start.limits)) as engine:
        _converse(engine)


def _converse(engine: Engine) -> None:
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401, as importing it gives `input` editing and recall
    _note("ready. Type a message, or /help.")
    system: list[dict[str, str]] = []
    turns: list[dict[str, str]] = []
    while (line := _read()) not in ("/exit", "/quit"):
        command, _, rest = line.partition(" ")
        if command in ("/clear", "/system"):
            turns.clear()
            if command == "/system":
                system = [{"role": "system", "content": rest}] if rest else []
            _note("The conversation starts afresh.")
        elif re.fullmatch(r"/\w*", line):
            _note(_HELP)
        elif line:
            _take_turn(engine, system, turns, {"role": "user", "content": line})


def _read() -> str:
    try:
        lines = [input("> ")]
        while lines[-1].endswith("\\"):
            lines[-1:] = [lines[-1][:-1], input("… ")]
        return "\n".join(lines).strip()
    except (EOFError, KeyboardInterrupt) as ending:
        click.echo()
        return "/exit" if isinstance(ending, EOFError) else ""


def _take_turn(
    engine: Engine, system: list[dict[str, str]], turns: list[dict[str, str]], asked: dict[str, str]
) -> None:
    """Forgets the oldest turns if it must, but only for a question that then fits."""
    for forgotten in range(0, len(turns) + 1, 2):
        try:
            answer = _answer(engine, [*system, *turns[forgotten:], asked])
        except RequestError as error:
            if error.code == "core_died":
                raise click.ClickException(str(error)) from error
            if error.code != "context_too_long" or forgotten == len(turns):
                click.echo(f"error: {error}", err=True)
                return
        else:
            if forgotten:
                _note(f"The context is full, so the first {forgotten} messages are forgotten.")
            turns[:] = [*turns[forgotten:], asked, {"role": "assistant", "content": answer}]
            return


def _answer(engine: Engine, messages: list[dict[str, str]]) -> str:
    text, note, thought = "", "stopped", False
    with contextlib.suppress(KeyboardInterrupt), contextlib.closing(engine.stream(messages)) as all:
        for chunk in all:
            if chunk.reasoning:
                click.secho(_CONTROLS.sub("", chunk.reasoning), dim=True, nl=False)
            thought |= bool(chunk.reasoning)
            gap = "\n\n" if thought and chunk.text and not text else ""
            click.echo(gap + _CONTROLS.sub("", chunk.text), nl=False)
            text += chunk.text
            note = _speed(chunk.completion) if chunk.completion else note
    click.echo()
    _note(note)
    return text


def _speed(answer: Completion) -> str:
    tokens, rounds = len(answer.token_ids), answer.speculation["rounds"]
    decoding_ms = (answer.timing["total_ms"] or 0) - (answer.timing["ttft_ms"] or 0)
    notes = [f"{tokens} tokens"]
    if rounds > 1 and decoding_ms > 0:
        rate = tokens * (rounds - 1) / rounds * 1000 / decoding_ms
        notes += [f"{rate:.1f} a second", f"{tokens / rounds:.1f} a round"]
    if answer.finish_reason == "length":
        notes.append("cut short by the end of the context")
    return ", ".join(notes)


def _note(text: str) -> None:
    click.secho(text, dim=True, err=True)
