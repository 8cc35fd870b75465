"""How a model writes tool calls, and the parser that takes them from an answer as it arrives."""

import functools
import itertools
import re
import secrets
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from engine.grammars.schemas import Schema
from engine.text.chat import NO_PARAMETERS, Function
from engine.text.cursor import Cursor, Emit, Reading, Trimmed
from engine.text.lark import ANY_TEXT, Rules, either, literal

Types = Mapping[str, frozenset[str]]  # the JSON types that each parameter may have
_FIELDS = {"$name": r"([\w.:-]+)", "$id": r"[\w-]+"}


class CallPiece(NamedTuple):
    number: int
    arguments: str
    id: str | None = None  # these come with a call's first piece
    name: str | None = None
    after: int = 0  # characters of the answer's content


def joined(pieces: Iterable[CallPiece]) -> list[CallPiece]:
    """One for each call."""
    runs = ([*run] for _, run in itertools.groupby(pieces, lambda piece: piece.number))
    return [run[0]._replace(arguments="".join(one.arguments for one in run)) for run in runs]


class ToolFormat:
    """Each subclass in `families/` is tried on a template. Its texts give both parser and grammar:

        start opening (head ARGUMENTS tail, with `between` between two) closing

    A head has `$name`, and may have `$id`. The parser takes any spacing, and the grammar this one.
    """

    start = ""  # with none, the calls are the whole answer
    other_starts: tuple[str, ...] = ()  # that its models write too
    opening = closing = ""
    heads: tuple[str, ...] = ()  # the usual one first
    after_head = r"\s*\{"  # a pattern for how the arguments begin
    tails: tuple[str, ...] = ("",)
    between: str | None = None  # None if each call has a start of its own
    again: str | None = ""  # what then comes before the next start; None if a turn has one call
    stops: tuple[str, ...] = ()  # tokens that end a turn of calls

    @property
    def starts(self) -> tuple[str, ...]:
        return (self.start, *self.other_starts) if self.start else ()

    @property
    def markers(self) -> Iterable[str]:
        """Texts whose tags reach the parser even if they are special tokens."""
        return *self.starts, self.opening, *self.heads, *self.tails, self.closing

    def new_id(self) -> str:
        return f"call_{secrets.token_hex(12)}"

    def fitting_id(self, id: str) -> str:
        """In place of one that a client sent, if templates demand a form."""
        return id

    def types(self, function: Function) -> Types:
        """What `read_arguments` must know of a function."""
        return {}

    def read_calls(self, text: Cursor, parser: "CallParser") -> Reading[str | None]:
        """Reads what follows a start. Returns the last that it took, if that proved no call."""
        taken = yield from text.skip(self.opening)
        while (other := (yield from self.read_call(text, parser))) is None:
            if not (yield from self.read_gap(text)):
                yield from text.skip(self.closing)
                return None
            taken = ""
        return taken + other

    def read_call(self, text: Cursor, parser: "CallParser") -> Reading[str | None]:
        """Returns what it took, if that proved no call."""
        head = yield from text.match(head_pattern(self.heads, self.after_head))
        if not head or (name := head[head.lastindex or 0]) not in parser.functions:
            return head[0] if head else ""
        yield from self.read_arguments(text, parser.begin(name), parser.functions[name])
        yield from text.skip(self.tails[0])
        return None

    def read_gap(self, text: Cursor) -> Reading[bool]:
        """Whether another call follows the same start."""
        if self.between is None:
            return False
        yield from text.skip(self.between)
        yield from text.spaces()
        return not (yield from text.peek(self.closing.strip()))

    def read_arguments(self, text: Cursor, emit: Emit, types: Types) -> Reading[None]:
        """Emits them as JSON."""
        yield from read_object(text, emit)

    def grammar(self, rules: Rules, functions: list[Function], several: bool) -> tuple[str, str]:
        """For an answer of calls alone, and for one that is free until it begins a call."""
        call = self.call_rule(rules, functions, self.heads)
        if several and self.between is not None:
            call = f"{call} ({rules.marked(self.between)} {call})*"
        rest = rules.add("rest", f"{self.opening_rule(rules)} {call} {rules.marked(self.closing)}")
        start = either(*map(rules.marked, self.starts))
        if several and self.between is None and self.again is not None:
            # Some models write this after the last call too, which must not force another.
            gap = self.again and f"{literal(self.again)}?"
            rest = f"{rest} {gap} ({start} {rest} {gap})*"
        return f"{start} {rest}", self.text_or_calls(rules, rest)

    def opening_rule(self, rules: Rules) -> str:
        return rules.marked(self.opening)

    def text_or_calls(self, rules: Rules, rest: str) -> str:
        """`rest` is all that follows the first start."""
        return f"{ANY_TEXT} | {either(*map(rules.text_through, self.starts))} {rest}"

    def arguments_rule(self, rules: Rules, schema: Schema, strict: bool) -> str:
        return rules.json(schema, loose=not strict)

    def call_rule(self, rules: Rules, functions: list[Function], heads: Sequence[str]) -> str:
        """One call of any of them."""

        def any_of(texts: Iterable[str], name: str) -> str:
            named = (text.replace("$name", name).split("$id") for text in texts)
            return either(*(" /[a-zA-Z0-9]{1,9}/ ".join(map(rules.marked, one)) for one in named))

        def call(function: Function) -> str:
            schema = {"type": "object"} | (function.parameters or NO_PARAMETERS)
            arguments = self.arguments_rule(rules, schema, bool(function.strict))
            return f"{any_of(heads, function.name)} {arguments} {any_of(self.tails, function.name)}"

        return rules.add("call", either(*map(call, functions)))


class CallParser:
    def __init__(self, format: ToolFormat, functions: Mapping[str, Types]) -> None:
        self._format, self.functions = format, functions
        self._text, self._content, self._pieces = Cursor(), list[str](), list[CallPiece]()
        self._reading, self._calls, self._said = self._read(), 0, 0

    def push(self, text: str, last: bool = False) -> tuple[str, list[CallPiece]]:
        """The content and the pieces of calls that are now certain."""
        self._text.feed(text, last)
        next(self._reading, None)
        content, pieces, self._pieces = "".join(self._content), self._pieces, []
        self._content.clear()
        return content, pieces

    def begin(self, name: str) -> Emit:
        """Begins a call, whose arguments are then given to the result."""
        number, self._calls = self._calls, self._calls + 1
        self._pieces.append(CallPiece(number, "", self._format.new_id(), name, self._said))
        return lambda text: self._pieces.append(CallPiece(number, text))

    def _say(self, text: str) -> None:
        self._content.append(text)
        self._said += len(text)

    def _read(self) -> Reading[None]:
        text, content, starts = self._text, Trimmed(self._say), self._format.starts
        if not starts:
            yield from self._read_calls((yield from text.spaces()), content)
        while start := (yield from text.through(starts, content)):
            yield from self._read_calls(start, content)
        content.end(keeps_spaces=not self._calls)

    def _read_calls(self, start: str, content: Trimmed) -> Reading[None]:
        before = self._calls
        other = yield from self._format.read_calls(self._text, self)
        if self._calls == before:
            content(start)
        else:
            content.end(keeps_spaces=False)
        if other is None:
            yield from self._text.spaces()
        content(other or "")


def read_object(text: Cursor, emit: Emit, depth: int = 0) -> Reading[None]:
    """Passes a JSON object on as it is written, or the rest of one that is `depth` deep."""
    yield from text.spaces()
    if not depth and not (yield from text.peek("{")):
        return
    while True:
        yield from text.until(("{", "}", '"', "<"), emit)
        # A tag ends an object whose braces never balanced.
        if not (mark := (yield from text.take("{", "}", '"'))):
            return
        emit(mark)
        if mark == '"':
            while (mark := (yield from text.through(('"', "\\"), emit))) == "\\":
                emit(mark + (yield from text.character()))
            emit(mark)
        depth += (mark == "{") - (mark == "}")
        if not depth:
            return


@functools.cache
def head_pattern(heads: tuple[str, ...], after: str) -> re.Pattern[str]:
    """Its last group is the function's name."""

    def spaced(head: str) -> str:
        atoms = re.findall(r"\$?\w+|\S", head)
        return "".join(rf"\s*{_FIELDS.get(atom) or re.escape(atom)}" for atom in atoms)

    return re.compile(f"(?:{'|'.join(map(spaced, heads))})(?={after})")
