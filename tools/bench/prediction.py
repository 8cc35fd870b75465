"""What a request's `prediction` gains when it is the file being edited, and costs when useless.

Run as `python -m tools.bench.prediction BUNDLE`.
"""

import contextlib
import time
from collections.abc import Sequence
from pathlib import Path

import click
import msgspec
from msgspec.structs import replace

from engine.control.names import make_policy, read_policy
from engine.core.loop import Core
from engine.request import Submit
from engine.text.prompts import Prompts
from graphs.backends import Progress
from graphs.build.prepared import Prepared, prepare
from graphs.bundle.source import Bundle
from graphs.errors import UserError
from graphs.runner import Runner
from graphs.sampling import Sampling
from tools.bench.prompts import OUR_PROMPTS, read_prompts
from tools.cli import run
from tools.flags import COUNT, bundle_argument, list_option, option, saves_report, threads_flag
from tools.progress import show_progress, track
from tools.stats import Ratio, paired_ratio
from tools.tables import model_names, print_table, ratio_text

_EDITS = Path(__file__).with_name("edits.jsonl")
_ASK = "This is {name}:\n\n```\n{text}```\n\n{edit} Reply with the whole file, and nothing else."
_EDIT_TOKENS = 256


class _Edit(msgspec.Struct):
    name: str
    edit: str
    text: str


class Answer(msgspec.Struct):
    tokens: int = 0
    rounds: int = 0
    seconds: float = 0.0  # in its own steps
    first_tokens: int = 0  # of the round that ended its prompt
    first_seconds: float = 0.0

    @property
    def decoding(self) -> tuple[int, float]:
        return self.tokens - self.first_tokens, self.seconds - self.first_seconds


class Race(msgspec.Struct):
    name: str
    decoding: Ratio | None
    whole: Ratio | None  # with the reading of the prompt
    predicted: list[Answer]
    baseline: list[Answer]


class _Running:
    """One request on a core of its own."""

    def __init__(self, core: Core, submit: Submit) -> None:
        self.core, self.answer, self.tokens = core, Answer(), list[int]()
        core.scheduler.submit(submit)

    def step(self) -> None:
        answer, began = self.answer, time.perf_counter()
        events = self.core.step()
        answer.seconds += time.perf_counter() - began
        for event in events:
            self.tokens += event.tokens
            answer.tokens, answer.rounds = len(self.tokens), answer.rounds + 1
            if answer.rounds == 1:
                answer.first_tokens, answer.first_seconds = answer.tokens, answer.seconds


def _side_by_side(pair: Sequence[_Running]) -> None:
    """Whichever is behind takes the next step, so both meet the same machine."""
    while left := [one for one in pair if not one.core.idle]:
        one = min(left, key=lambda one: (one.answer.tokens, one.answer.seconds))
        one.step()
        while one.core.runner.device.queues and not one.core.idle:
            one.step()  # or its queued round would run in the other's time
    if pair[0].tokens != pair[1].tokens:
        raise UserError("a prediction changed an answer")


def race(
    name: str,
    baseline: str,
    submits: list[Submit],
    prepared: Prepared,
    runners: list[Runner],
    progress: Progress,
) -> Race:
    """`adaptive` with each prediction, against the policy `baseline` without it."""
    spec, surface = prepared.recipe.spec, prepared.profile.surface
    policies = [make_policy(one, spec, surface, prepared.priors) for one in ("adaptive", baseline)]
    ours, theirs = list[Answer](), list[Answer]()
    for submit in track(submits, name, progress):
        runners.reverse()  # as one copy of the weights may lie better than the other
        sides = zip(runners, policies, (submit, replace(submit, prediction=[])), strict=True)
        pair = [_Running(Core(runner, policy), one) for runner, policy, one in sides]
        _side_by_side(pair)
        ours.append(pair[0].answer)
        theirs.append(pair[1].answer)
    decoding = paired_ratio(*([one.decoding for one in side] for side in (ours, theirs)))
    whole = paired_ratio(*([(one.tokens, one.seconds) for one in side] for side in (ours, theirs)))
    return Race(name, decoding, whole, ours, theirs)


def _workloads(bundle: Bundle, chats: int, chat_tokens: int) -> list[tuple[str, str, list[Submit]]]:
    encoder = Prompts(bundle)
    edits = msgspec.json.Decoder(_Edit).decode_lines(_EDITS.read_bytes())
    files = [encoder.encode_prediction(edit.text) for edit in edits]
    texts = (_ASK.format(**msgspec.structs.asdict(edit)) for edit in edits)
    asked = [encoder.encode_chat([{"role": "user", "content": text}]) for text in texts]
    questions = [one.tokens for one in read_prompts(OUR_PROMPTS, encoder, bundle.spec, chats)]

    def submits(prompts: list[list[int]], tokens: int, shift: int) -> list[Submit]:
        sampling = Sampling(max_tokens=tokens, stop_tokens=bundle.text.eos_tokens)
        return [
            Submit(key, prompt, sampling, prediction=files[(key + shift) % len(files)])
            for key, prompt in enumerate(prompts)
        ]

    return [
        ("An edit, with its file, over plain decoding", "off", submits(asked, _EDIT_TOKENS, 0)),
        ("An edit, with another file, over none", "adaptive", submits(asked, _EDIT_TOKENS, 1)),
        ("A chat, with a file, over none", "adaptive", submits(questions, chat_tokens, 0)),
    ]


@click.command()
@bundle_argument
@option("--chats", COUNT, 12, "How many of the prompts of `engine bench`.")
@option("--chat-tokens", COUNT, 64, "Of each of their answers.")
@list_option("--k", "0,1,2,3,5", "Those of the bundle's depths that the controller may take.")
@saves_report
@threads_flag
def main(
    bundle: Bundle, chats: int, chat_tokens: int, k: list[int], threads: int
) -> dict[str, object]:
    """Race greedy requests with a prediction against the same without, one at a time."""
    for depth in k:
        read_policy(f"fixed:{depth}", bundle.spec)
    spec = replace(bundle.spec, ks=tuple(sorted({0, *k})), trees=())
    workloads = _workloads(bundle, chats, chat_tokens)
    with show_progress() as progress, contextlib.ExitStack() as devices:
        prepared = prepare(bundle, threads, progress)
        runners = [prepared.load(bundle.spec.max_context) for _ in range(2)]
        prepared = prepared._replace(recipe=prepared.recipe._replace(spec=spec))
        for runner in runners:
            devices.callback(runner.device.close)
        warm_up = [Submit(0, [1], Sampling(max_tokens=2))]
        race("Warming up", "off", warm_up, prepared, runners, progress)
        races = [race(*workload, prepared, runners, progress) for workload in workloads]
    rows = [[one.name, ratio_text(one.decoding), ratio_text(one.whole)] for one in races]
    print_table("Speed", ["", "decoding", "with the prompt"], rows)
    subject = {"models": model_names(bundle.spec), "machine": prepared.profile.machine}
    return {"format_version": 1, **subject, "threads": threads, "k": spec.ks, "races": races}


if __name__ == "__main__":
    run(main, "python -m tools.bench.prediction")
