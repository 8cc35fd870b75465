"""How far quantised models stray from the exact one: KL divergence on real text.

The text is cut into windows, and each window's second half is scored, as llama-perplexity does.
"""

from collections.abc import Iterator
from pathlib import Path

import click
import msgspec
import numpy as np

from graphs.backends import Progress, get_backend
from graphs.build.prepared import ensure_check, open_rig
from graphs.bundle.derived import ensure_derived, origin_here
from graphs.bundle.source import Bundle
from graphs.checkpoints.tokenizer import read_tokenizer
from graphs.errors import UserError
from graphs.models.quantize import GROUPS
from graphs.program.buckets import MOST_SCORED
from graphs.rig import Lane, Rig
from graphs.runner import Piece
from graphs.textfiles import read_text
from plugins.records import Task
from tools.cli import run
from tools.flags import FILE, PATH, option, saves_report, threads_flag
from tools.progress import show_progress
from tools.stats import percentiles, standard_error
from tools.tables import model_names, print_table

FORMAT_VERSION = 1
_MAGIC = b"_logits_"
# llama-perplexity saves no log-probability more than this below the best. Every model is cut off
# alike, so that the figures compare.
_DEPTH = 16


class Divergence(msgspec.Struct):
    name: str
    mean: float  # nats a token
    standard_error: float  # over windows
    p99: float
    same_top_token: float
    by_window: list[float]


class DivergenceReport(msgspec.Struct):
    format_version: int
    exact: str
    text: str
    window: int
    positions: int
    models: list[Divergence]


def read_saved_logits(path: Path) -> tuple[np.ndarray, np.ndarray]:
    """The windows of tokens and the rows in a file of `llama-perplexity --save-all-logits`."""
    with path.open("rb") as file:
        head = file.read(len(_MAGIC) + 12)
    problem = f"{path} is neither a bundle nor a whole file of llama-perplexity's logits"
    if len(head) < len(_MAGIC) + 12 or not head.startswith(_MAGIC):
        raise UserError(problem)
    window, vocab, windows = np.frombuffer(head, "<i4", offset=len(_MAGIC)).tolist()
    scored, start = window - window // 2 - 1, len(head) + 4 * windows * window
    size = 8 + 2 * (vocab + vocab % 2)
    if min(scored, vocab, windows) < 1 or path.stat().st_size != start + windows * scored * size:
        raise UserError(problem)
    fields = {"names": ["step", "least", "levels"], "formats": ["<f4", "<f4", ("<u2", vocab)]}
    row = np.dtype({**fields, "itemsize": size})  # type: ignore[call-overload]
    tokens = np.fromfile(path, "<i4", windows * window, offset=len(head))
    return tokens.reshape(windows, window), np.memmap(path, row, "r", start, (windows, scored))


def _saved_logprobs(window: np.ndarray) -> np.ndarray:
    return np.asarray(window["least"][:, None] + window["step"][:, None] * window["levels"])


def window_logprobs(rig: Rig, tokens: np.ndarray) -> np.ndarray:
    """After each token of the second half but the last: [positions, vocab]."""
    bucket, half, rows = rig.spec.mixed(MOST_SCORED), len(tokens) // 2, []
    rig.start(0, tokens[: half + 1], drafting=False)
    for start in range(half, len(tokens) - 1, size := min(bucket.prompt, MOST_SCORED)):
        piece = Piece(Task.SCORE, start, tokens[start : start + size + 1])
        rig.round(bucket, [Lane(0, 0, piece=piece)])
        rows.append(rig.logits()[0])
    logits = np.concatenate(rows)
    logits -= logits.max(axis=1, keepdims=True)
    total = np.exp(logits).sum(axis=1, keepdims=True, dtype=np.float64)
    return np.asarray(np.maximum(logits, -_DEPTH) - np.log(total), np.float32)


def kl_divergence(exact: np.ndarray, other: np.ndarray) -> np.ndarray:
    """By position, from log-probabilities, over the tokens that the exact model gives a chance."""
    chance = np.where(exact > exact.min(axis=1, keepdims=True), np.exp(exact), 0)
    return np.asarray((chance * (exact - other)).sum(axis=1, dtype=np.float64))


def _summarise(name: str, kl: np.ndarray, agreed: np.ndarray) -> Divergence:
    means = kl.mean(axis=1)
    error, [p99] = standard_error(means), percentiles(kl, 99)
    return Divergence(name, float(kl.mean()), error, p99, float(agreed.mean()), means.tolist())


def _cut_text(path: Path, bundle: Bundle, windows: int, window: int) -> np.ndarray:
    tokens = read_tokenizer(bundle.source_folder).encode(read_text(path)).ids
    if len(tokens) < windows * window:
        raise UserError(f"{path} has {len(tokens)} tokens, too few for {windows} windows")
    return np.array(tokens[: windows * window], np.int32).reshape(windows, window)


def _bundle_logprobs(
    bundle: Bundle, tokens: np.ndarray, threads: int, progress: Progress
) -> Iterator[np.ndarray]:
    # No timing matters here, and a profile takes minutes.
    origin = origin_here(bundle)
    backend, recipe = get_backend(origin.backend), ensure_derived(bundle, origin, progress)
    check = ensure_check(bundle, recipe, threads, progress)
    with open_rig(backend, recipe, tokens.shape[1], threads, check.tuning) as rig:
        for window in tokens:
            yield window_logprobs(rig, window)


@click.command()
@click.argument("exact_path", metavar="EXACT", type=PATH)
@click.argument("paths", metavar="OTHER...", nargs=-1, required=True, type=Path)
@option("--text", FILE, help="What to score.")
@option("--windows", click.IntRange(min=2), 16, "Taken from --text.")
@option("--window", click.IntRange(min=4), 256, "Tokens in each.")
@saves_report
@threads_flag
def divergence(
    exact_path: Path,
    paths: tuple[Path, ...],
    text: Path | None,
    windows: int,
    window: int,
    threads: int,
) -> DivergenceReport:
    """Compare models with the bundle EXACT, which has its checkpoint's own precision.

    Each OTHER is a bundle, or a file of `llama-perplexity --save-all-logits`. Such a file brings
    its own tokens, which then stand in for --text.
    """
    exact = Bundle(exact_path)
    if exact.spec.target.format in GROUPS:
        raise UserError(f"{exact_path} is quantised; build EXACT without --weights")
    saved = {path: read_saved_logits(path) for path in paths if path.is_file()}
    bundles = {path: Bundle(path) for path in paths if path not in saved}
    if bool(saved) == bool(text):
        raise click.UsageError("give either --text or files of logits")
    tokens = _cut_text(text, exact, windows, window) if text else next(iter(saved.values()))[0]
    for path, (theirs, rows) in saved.items():
        if rows["levels"].shape[2] != exact.spec.vocab or not np.array_equal(theirs, tokens):
            raise UserError(f"{path} was made with other tokens, or another vocabulary")
        if theirs.min() < 0 or theirs.max() >= exact.spec.vocab:
            raise UserError(f"{path} holds a token that is not in the vocabulary")
    for bundle in (exact, *bundles.values()):
        if bundle.spec.vocab != exact.spec.vocab or bundle.spec.max_context < tokens.shape[1]:
            raise UserError(f"{bundle.path} has another vocabulary, or too short a context")

    with show_progress() as progress:
        others = [
            map(_saved_logprobs, saved[path][1])
            if path in saved
            else _bundle_logprobs(bundles[path], tokens, threads, progress)
            for path in paths
        ]
        scores = []
        for truth, *found in zip(
            _bundle_logprobs(exact, tokens, threads, progress), *others, strict=True
        ):
            best = truth.argmax(axis=1)
            scores.append([(kl_divergence(truth, one), one.argmax(1) == best) for one in found])
            progress("Scoring windows", len(scores), len(tokens))
    by_model = np.array(scores).transpose(1, 2, 0, 3)  # [model, KL or agreed, window, position]
    names = [
        path.name if path in saved else model_names(bundles[path].spec)["target"] for path in paths
    ]
    report = DivergenceReport(
        format_version=FORMAT_VERSION,
        exact=model_names(exact.spec)["target"],
        text=text.name if text else "the tokens in the files of logits",
        window=tokens.shape[1],
        positions=by_model[0, 0].size,
        models=[_summarise(name, *one) for name, one in zip(names, by_model, strict=True)],
    )
    _print(report)
    return report


def _print(report: DivergenceReport) -> None:
    def row(one: Divergence) -> list[str]:
        mean = f"{one.mean:.5f} ± {one.standard_error:.5f}"
        return [one.name, mean, f"{one.p99:.4f}", f"{one.same_top_token:.1%}"]

    title = f"KL divergence from {report.exact}, over {report.positions} positions"
    print_table(title, ["", "mean, nats", "p99", "same top token"], map(row, report.models))


if __name__ == "__main__":
    run(divergence, "python -m tools.bench.divergence")
