"""The models, and the sizes, that the self-test builds and times."""

from functools import partial

from msgspec.structs import replace

from graphs.build.fit import LARGEST
from graphs.models.quantize import Format
from tools.selftest import models
from tools.selftest.harness import Subject
from tools.selftest.models import LLAMA_1B, LLAMA_8B, TINY, first_layers, made_up, random_weights

QUANTISED: tuple[Format, ...] = ("int4", "int8", "fp8")
_SMALL_VOCAB = 4500  # more than two blocks of it


def served(tiny: bool) -> list[Subject]:
    """The larger is sized as a build with no flags sizes it on an H100."""
    if tiny:
        return [made_up("tiny", TINY, models.tiny(layers=1), "bf16", (1,), (0, 1), (4,), 8)]
    ks, (batches, chunks, context) = (0, 1, 2, 3, 4), LARGEST
    pair = made_up("llama-3.1-8b", LLAMA_8B, LLAMA_1B, "bf16", batches, ks, chunks, context)
    return [
        made_up("llama-3.2-1b", LLAMA_1B, None, "bf16", (1, 8), (0, 4), (128,), 8192),
        pair._replace(spec=replace(pair.spec, trees=(4,))),
    ]


def variations(tiny: bool) -> list[Subject]:
    """The smaller model again, with the options that change its kernels."""
    spec = replace(served(tiny)[0].spec, batches=(1,), draft=None)
    specs = {"int4": replace(spec, target=spec.target.in_format("int4"))}
    if not tiny:
        specs["fast-numerics"] = replace(spec, numerics="fast")
    return [Subject(name, one, random_weights) for name, one in specs.items()]


def quantised() -> list[Subject]:
    """The larger model for one request. As in a build, int4 has a head of int8."""
    spec = models.make_spec(LLAMA_8B, None, "bf16", (1,), (0,), (128,), 8192)
    specs = {f: replace(spec, target=spec.target.in_format(f)) for f in QUANTISED}
    return [Subject(f"llama-3.1-8b-{f}", one, random_weights) for f, one in specs.items()]


def slices(tiny: bool) -> list[Subject]:
    """Two layers in each format: wide enough to pipeline, small enough for the reference."""
    shape = models.tiny(layers=1) if tiny else first_layers(LLAMA_8B, 2)
    formats: tuple[Format, ...] = ("fp16",) if tiny else ("bf16", "fp16", "fp32")
    return [made_up(f"slice-{f}", shape, None, f, (8,), (0,), (64,), 288) for f in formats]


def extreme(tiny: bool) -> list[Subject]:
    """The largest batch and piece, with a context past 8,192."""
    if tiny:
        spec = models.make_spec(models.tiny(layers=1), None, "fp8", (2,), (0,), (4,), 8)
        return [Subject("tiny-fp8", replace(spec, kv="fp8"), random_weights)]
    shape, sizes = first_layers(LLAMA_8B, 2, _SMALL_VOCAB), ((1, 256), (0,), (4096,), 9000)
    specs = {str(f): models.make_spec(shape, None, f, *sizes) for f in ("bf16", *QUANTISED)}
    specs["fp8"] = replace(specs["fp8"], kv="fp8")
    return [Subject(f"8b-{name}", one, random_weights) for name, one in specs.items()]


def packed() -> list[Subject]:
    """Few slots, whose texts grow past a split, and many. Every row's logits are kept."""
    pair = first_layers(LLAMA_8B, 2, _SMALL_VOCAB), first_layers(LLAMA_1B, 1, _SMALL_VOCAB)
    real = partial(made_up, ks=(0, 4), chunk_sizes=(16, 256), max_context=600)
    return [real(f"{slots}-slots", *pair, batches=(4, slots)) for slots in (8, 256)]
