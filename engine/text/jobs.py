"""Checks a request, and works out all that running it needs."""

import copy
import hashlib
import secrets
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from engine.text.answer import Answer
from engine.text.calls import CallParser, ToolFormat, Types
from engine.text.constraints import Constraints
from engine.text.detokenizer import Detokenizer, drops_space
from engine.text.dialect import THOUGHT_FORMATS, Dialect
from engine.text.errors import invalid
from engine.text.families.hermes import Hermes
from engine.text.families.think import Think
from engine.text.lark import TAG
from engine.text.prompts import Allow, Prompts
from engine.text.request import Id, Request, check_prompt, make_sampling
from engine.text.thoughts import ThoughtFormat, ThoughtParser
from graphs.bundle.source import Bundle
from graphs.checkpoints.spellings import Spellings
from graphs.sampling import Sampling
from plugins.records import MAX_STOPS

MAX_LOGPROB_VALUES = 1 << 22  # that all the answers to one request may hold
_STAND_INS = range(0xD800, 0xE000)  # characters that no text has


class Chat(NamedTuple):
    """How a chat's answer is read."""

    thoughts: ThoughtFormat | None
    thinking: bool | None  # whether the prompt ends inside a thought; None if none may come
    continues: bool  # the last message
    tools: ToolFormat | None  # if some are offered
    functions: dict[str, Types]
    conversation: bytes  # the same for all of its turns


class Job(NamedTuple):
    """One prompt of a request. It holds nothing that only making it needed, which may be large."""

    id: Id
    prompt: list[int]
    text: str  # of a raw prompt
    sampling: Sampling
    grammar: str | None
    constraint: str  # the field that the grammar comes from
    stops: dict[str, str]  # as each is matched, and as it was asked for
    stand_ins: dict[int, str]  # by which `stops` name tokens that have no text
    chat: Chat | None
    prompt_logprobs: int | None
    answered: bool  # or else it is only scored
    stream: bool
    speculate: bool
    priority: int
    prediction: list[int]

    def logprob_values(self, tokens: int, prompt_tokens: int) -> int:
        """How many it reports for so many tokens of its answer and of its prompt."""
        own, scored = self.sampling.logprobs, self.prompt_logprobs
        values = 0 if own is None else tokens * (own + 1)
        return values if scored is None else values + prompt_tokens * (scored + 1)


class Jobs:
    def __init__(self, bundle: Bundle, allow: Allow = lambda seconds: None) -> None:
        self.bundle, self.prompts = bundle, Prompts(bundle, allow)
        self.spellings = Spellings(tokenizer := self.prompts.tokenizer)
        self._unwritten = self.prompts.special_tokens - self._markers(Think(), Hermes())
        # A vocabulary may have thousands of special tokens, so answers share these sets.
        self._silent_by_kinds: dict[tuple[type, ...], frozenset[int]] = {}
        self._texts: dict[int, str] = {}
        self._drops_space = drops_space(tokenizer)

    def set_context(self, tokens: int) -> None:
        """A deploy may change it. All else about text stays as the bundle has it."""
        if tokens != self.bundle.spec.max_context:
            self.prompts.set_context(tokens)
            self.bundle = copy.copy(self.bundle)
            self.bundle.spec = replace(self.bundle.spec, max_context=tokens)

    def characters_of(self, token: int, job: Job) -> int:
        """How many characters of a text begin in this token."""
        if token in self._unwritten and self.spellings.text_of(token) not in job.text:
            return 0
        return sum(byte >> 6 != 2 for byte in self.spellings.bytes_of(token))

    def answer(self, job: Job) -> Answer:
        chat, least, stops = job.chat, job.sampling.min_tokens, [*job.stops]
        # Where a text is continued, its end decides whether the answer begins with a space.
        before = [] if chat and not chat.continues else job.prompt
        tokenizer, silent = self.prompts.tokenizer, self._silent(chat)
        detokenizer = Detokenizer(tokenizer, silent, before, stops, self._texts)
        thoughts = calls = None
        if chat and chat.thoughts:
            thoughts = ThoughtParser(chat.thoughts, bool(chat.thinking), chat.continues)
        if chat and chat.tools:
            calls = CallParser(chat.tools, chat.functions)
        return Answer(detokenizer, stops, least, len(job.prompt), job.stand_ins, thoughts, calls)

    def make(self, request: Request) -> Job:
        return self.make_all([request])[0]

    def make_all(self, requests: Sequence[Request], choices: int = 1) -> list[Job]:
        """The first has the options of all, which are worked out once. The rest are raw prompts."""
        jobs, seed = [first := self._make(requests[0])], requests[0].seed
        for request in requests[1:]:
            sampling = replace(first.sampling, seed=secrets.randbits(64) if seed is None else seed)
            prompt = self._prompt(request)
            jobs.append(first._replace(prompt=prompt, text=request.prompt or "", sampling=sampling))
        if (values := choices * sum(map(self._logprob_values, jobs))) > MAX_LOGPROB_VALUES:
            raise invalid(
                f"the reply could hold {values} logprobs, and the limit is {MAX_LOGPROB_VALUES}; "
                "lower `max_tokens`, `n` or the number of alternatives, or send fewer prompts",
                "logprobs",
            )
        return jobs

    def _make(self, request: Request) -> Job:
        dialect = self.prompts.dialect_for(request)
        tools = dialect.tools if request.functions else None
        constraints = Constraints(request, tools, self.prompts.added_tokens)
        sampling = make_sampling(request, self.bundle.spec, self.bundle.text)
        prompt, chat = self._prompt(request), None
        if request.messages:
            chat = self._chat(request, dialect, tools, prompt)
            if not request.ignore_eos:
                sampling = self._ending_at(self._ends(dialect, chat), sampling)
        elif request.suffix and not request.ignore_eos:
            sampling = self._ending_at(self.prompts.infill.ends, sampling)
        unspaced = self._drops_space and bool(chat and not chat.continues)
        thoughts = chat.thoughts if chat and chat.thinking is not None else None
        if grammar := constraints.grammar(thoughts, bool(chat and chat.thinking), unspaced):
            self._check_ending(request)
        stops, stand_ins = self._stops(request.stop_strings, self._silent(chat))
        return Job(
            id=request.id,
            prompt=prompt,
            text=request.prompt or "",
            sampling=sampling,
            grammar=grammar,
            constraint=request.constraint or "tools",
            stops=stops,
            stand_ins=stand_ins,
            chat=chat,
            prompt_logprobs=request.prompt_logprobs,
            answered=request.max_tokens != 0,
            stream=bool(request.stream),
            speculate=request.speculate is not False,
            priority=request.priority or 0,
            prediction=self.prompts.encode_prediction(request.prediction or ""),
        )

    def _prompt(self, request: Request) -> list[int]:
        check_prompt(prompt := self.prompts.encode_request(request), self.bundle.spec)
        return prompt

    def _chat(
        self, request: Request, dialect: Dialect, tools: ToolFormat | None, prompt: list[int]
    ) -> Chat:
        end = self.prompts.tokenizer.decode(prompt[-48:], skip_special_tokens=False).rstrip()
        # A variable that no probe knows may make the template open a thought.
        opened = (one for one in THOUGHT_FORMATS if end.endswith(one.start))
        thoughts = dialect.thoughts or next(opened, None)
        return Chat(
            thoughts=thoughts,
            thinking=_thinking(request, thoughts, end) if thoughts else None,
            continues=bool(request.continue_final_message),
            tools=tools,
            functions={one.name: tools.types(one) for one in request.functions} if tools else {},
            conversation=_conversation(request),
        )

    def _markers(self, *formats: ThoughtFormat | ToolFormat | None) -> set[int]:
        return self._ids(tag for f in formats if f for tag in TAG.findall(" ".join(f.markers)))

    def _ids(self, texts: Iterable[str]) -> set[int]:
        added = self.prompts.added_tokens
        return {added[text] for text in texts if text in added}

    def _silent(self, chat: Chat | None) -> frozenset[int]:
        """The special tokens that have no text in an answer: all that its parsers do not read."""
        formats = (chat.thoughts, chat.tools) if chat else (None, None)
        if (kinds := tuple(map(type, formats))) not in self._silent_by_kinds:
            self._silent_by_kinds[kinds] = self._unwritten - self._markers(*formats)
        return self._silent_by_kinds[kinds]

    def _ends(self, dialect: Dialect, chat: Chat) -> set[int]:
        ends = self._ids(stop for one in (chat.thoughts, chat.tools) if one for stop in one.stops)
        closing = self.prompts.end_of_turn(dialect)
        if closing is not None and closing not in self._markers(chat.thoughts, chat.tools):
            ends.add(closing)
        return ends

    def _ending_at(self, tokens: set[int], sampling: Sampling) -> Sampling:
        room = MAX_STOPS - len(stops := sampling.stop_tokens)
        more = sorted(x for x in tokens.difference(stops) if x < self.bundle.spec.vocab)[:room]
        return replace(sampling, stop_tokens=tuple(sorted([*stops, *more])))

    def _check_ending(self, request: Request) -> None:
        for name in ("ignore_eos", "min_tokens"):
            if getattr(request, name):
                raise invalid(f"`{name}` cannot go with a grammar, which decides the end", name)
        if not self.bundle.text.eos_tokens:
            raise invalid("this model has no EOS token, so it cannot end a constrained answer")

    def _stops(
        self, stops: list[str], silent: frozenset[int]
    ) -> tuple[dict[str, str], dict[int, str]]:
        """One that spells a special token is met by that token too, though it has no text."""
        stand_ins: dict[int, str] = {}

        def stand_in(spelling: str) -> str:
            if (token := self.prompts.tokenizer.token_to_id(spelling)) not in silent:
                return spelling
            return stand_ins.setdefault(token, chr(_STAND_INS[len(stand_ins) % len(_STAND_INS)]))

        forms = {self.prompts.spelling.sub(lambda one: stand_in(one[0]), s): s for s in stops}
        return forms | {stop: stop for stop in stops}, stand_ins

    def _logprob_values(self, job: Job) -> int:
        room = self.bundle.spec.max_context - len(job.prompt)
        return job.logprob_values(
            job.answered * min(job.sampling.max_tokens, room), len(job.prompt)
        )


def _thinking(request: Request, format: ThoughtFormat, end: str) -> bool | None:
    """Whether the prompt's `end` leaves a thought open for the model; None if none may come."""
    continued = request.messages if request.continue_final_message else None
    if continued and (begun := continued[-1].text.strip()):
        return begun.rfind(format.start) > begun.rfind(format.end) or None
    return None if end.endswith(format.lead or format.end) else end.endswith(format.start)


def _conversation(request: Request) -> bytes:
    """Its messages up to the user's first. A system message alone is shared by too many."""
    said = hashlib.sha256()
    for message in request.messages or ():
        said.update(msgspec.msgpack.encode([message.role, message.text]))
        if message.role == "user":
            break
    return said.digest()
