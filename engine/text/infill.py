"""Prompts for filling in the middle of a text, in each family's own tokens."""

from collections.abc import Callable
from typing import NamedTuple

from tokenizers import Tokenizer

from engine.text.detokenizer import drops_space
from engine.text.errors import invalid


class _Format(NamedTuple):
    prefix: str
    suffix: str
    middle: str | None
    suffix_first: bool = False

    @property
    def tags(self) -> set[str]:
        return {self.prefix, self.suffix, self.middle or self.prefix}


_FORMATS = (
    _Format("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen, CodeGemma, Granite 4
    _Format("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder, Granite 3
    _Format("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),  # SantaCoder
    _Format(
        "<\uff5cfim▁begin\uff5c>", "<\uff5cfim▁hole\uff5c>", "<\uff5cfim▁end\uff5c>"
    ),  # DeepSeek
    _Format("▁<PRE>", "▁<SUF>", "▁<MID>"),  # Code Llama
    _Format("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),  # GLM
    _Format("<[fim-prefix]>", "<[fim-suffix]>", "<[fim-middle]>", suffix_first=True),  # Seed-Coder
    _Format("[PREFIX]", "[SUFFIX]", None, suffix_first=True),  # Codestral
)
# A model ends the middle as it ended a file in training, which need not be with its EOS.
_ENDS = ["<|endoftext|>", "▁<EOT>", "<|file_sep|>", "<file_sep>", "<|file_separator|>"]
_ENDS += ["<|fim_pad|>", "<fim_pad>", "<fim-pad>", "<|repo_name|>"]
_ANCHOR = "☺"  # in SentencePiece's vocabularies, it merges with nothing that follows it


class Infill:
    def __init__(self, tokenizer: Tokenizer) -> None:
        spellings = [*_ENDS, *(tag for one in _FORMATS for tag in one.tags)]
        self._ids = {x: id for x in spellings if (id := tokenizer.token_to_id(x)) is not None}
        self._adds_space = drops_space(tokenizer)
        self._format = next((one for one in _FORMATS if one.tags <= self._ids.keys()), None)

    @property
    def ends(self) -> set[int]:
        return set(self._ids.values())

    def prompt(self, prefix: str, suffix: str, encode: Callable[[str], list[int]]) -> list[int]:
        if not (format := self._format):
            raise invalid(
                "`suffix` needs fill-in tokens, and this model's tokenizer has none", "suffix"
            )
        before = [self._ids[format.prefix], *encode(prefix)]
        rest = _as_continuation(suffix, encode) if self._adds_space else encode(suffix)
        after = [self._ids[format.suffix], *rest]
        middle = [self._ids[format.middle]] if format.middle else []
        return (after + before if format.suffix_first else before + after) + middle


def _as_continuation(text: str, encode: Callable[[str], list[int]]) -> list[int]:
    """Without the space that SentencePiece puts before a whole text."""
    anchor, anchored = encode(_ANCHOR), encode(_ANCHOR + text)
    return anchored[len(anchor) :] if anchored[: len(anchor)] == anchor else encode(text)
