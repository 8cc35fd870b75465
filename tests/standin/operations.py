"""The operations of Triton's IR, in NumPy.

A tensor is held as a scalar, or as an array of its rank in which any axis may have length 1, so
splats and broadcasts cost nothing. Integers are held as signed, and pointers as int64.
"""

import re

import ml_dtypes
import numpy as np

i1, i8, i16, i32, i64 = np.bool_, np.int8, np.int16, np.int32, np.int64
bf16, f16, f32, f64 = ml_dtypes.bfloat16, np.float16, np.float32, np.float64
f8E4M3FN = ml_dtypes.float8_e4m3fn

# `{0}` is the first operand; `to` and `shape` are of the last type on the line, and `given` is the
# shape of the first.
_SPELLINGS = {
    "tt.splat tt.broadcast tt.int_to_ptr tt.ptr_to_int": "{0}",
    "arith.addi arith.addf": "{0} + {1}",
    "arith.subi arith.subf": "{0} - {1}",
    "arith.muli arith.mulf": "{0} * {1}",
    "arith.divf tt.precise_divf": "{0} / {1}",
    "arith.negf": "-{0}",
    "arith.divsi": "({0} - np.fmod({0}, {1})) // {1}",
    "arith.remsi arith.remf": "np.fmod({0}, {1})",
    "arith.divui": "(unsigned({0}) // unsigned({1})).view({to})",
    "arith.remui": "(unsigned({0}) % unsigned({1})).view({to})",
    "arith.andi": "{0} & {1}",
    "arith.ori": "{0} | {1}",
    "arith.xori": "{0} ^ {1}",
    "arith.shli": "{0} << {1}",
    "arith.shrsi": "{0} >> {1}",
    "arith.shrui": "(unsigned({0}) >> unsigned({1})).view({to})",
    "arith.maxsi arith.maximumf": "np.maximum({0}, {1})",
    "arith.minsi arith.minimumf": "np.minimum({0}, {1})",
    "arith.maxnumf": "np.fmax({0}, {1})",
    "arith.minnumf": "np.fmin({0}, {1})",
    "tt.mulhiui": "high_word({0}, {1})",
    "arith.select": "np.where({0}, {1}, {2})[()]",
    "arith.extf arith.truncf arith.fptosi": "{0}.astype({to})",
    "tt.fp_to_fp": "saturated({0}, {to})",
    "arith.extsi arith.sitofp": "signed({0}).astype({to})",
    "arith.extui arith.uitofp": "unsigned({0}).astype({to})",
    "arith.trunci": "({0} & 1 if {to} is i1 else {0}).astype({to})",
    "tt.bitcast arith.bitcast": "{0}.view({to})",
    "math.absf math.absi": "abs({0})",
    "math.exp math.exp2 math.log math.log2 math.sqrt": "np.{name}({0})",
    "math.sin math.cos math.floor math.ceil": "np.{name}({0})",
    "tt.precise_sqrt": "np.sqrt({0})",
    "math.rsqrt": "1 / np.sqrt({0})",
    "math.fma": "({0}.astype(f64) * {1} + {2}).astype({to})",
    "tt.expand_dims": "{0}[(slice(None),) * {axis} + (None,)] if {0}.ndim else {0}",
    "tt.reshape tt.unsplat": "whole({0}, {given}).reshape({shape})[()]",
    "tt.trans": "whole({0}, {given}).transpose({order})",
    "tt.split": "np.moveaxis(whole({0}, {given}), -1, 0)",
    "tt.join": "np.stack([whole({0}, {given}), whole({1}, {given})], -1)",
    "tt.gather": "np.take_along_axis(whole({0}, {given}), whole({1}, {shape}), {axis})",
    "tt.dot": "dot({0}, {1}, {2}, {given}, {shape})",
    "gpu.barrier ttg.barrier": "None",
    # What `interpreter.py` supplies.
    "tt.get_program_id": "program[{dimension}]",
    "tt.get_num_programs": "programs[{dimension}]",
    "tt.addptr": "{0} + {1} * i64({step})",
    "tt.load": "load({pointee}, {all})",
    "tt.store": "store({pointee}, {all})",
    "tt.atomic_rmw": "atomic({word!r}, {pointee}, {given}, {all})",
    "tt.elementwise_inline_asm": "assembly({quoted!r}, {all})",
}
_BY_NAME = {name: text for names, text in _SPELLINGS.items() for name in names.split()}
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_UFUNCS = {" + ": "add", "np.fmax": "fmax", "np.fmin": "fmin"}
_UFUNCS |= {"np.maximum": "maximum", "np.minimum": "minimum"}
_TYPE = re.compile(r"(?:tensor<((?:\d+x)*))?(!tt\.ptr<)?(bf16|f8E4M3FN|[if]\d+)")


def _types(rest):
    """For each type after the last colon: its shape, its element, and whether it points to that."""
    found = _TYPE.findall(rest.rpartition(" : ")[2]) if " : " in rest else []
    return [(tuple(map(int, sizes.split("x")[:-1])), name, bool(to)) for sizes, to, name in found]


def _attribute(name, rest):
    found = re.search(rf"\b{name} = (?:array<i32: )?(-?\d+(?:, \d+)*)", rest)
    return found and found[1]


def spell(name, operands, rest):
    word = re.match(r"\W*(\w*)", rest)[1]
    if name in ("arith.cmpi", "arith.cmpf"):
        return _comparison(name, word, *operands)
    assert name in _BY_NAME, f"the stand-in has no {name}; add it to {__file__}"
    types = _types(rest) or [((), "i32", False)]
    (given, first, _), (shape, last, points) = types[0], types[-1]
    return _BY_NAME[name].format(
        *operands,
        all=", ".join(operands),
        name=name.partition(".")[2],
        to="i64" if points else last,
        shape=shape,
        given=given,
        pointee=first,
        step=np.dtype(globals()[first]).itemsize,
        axis=_attribute("axis", rest),
        order=_attribute("order", rest),
        word=word,
        dimension="xyz".find(word),
        quoted=rest.partition('"')[2].partition('"')[0],
    )


def _comparison(name, predicate, a, b):
    kind, sign = predicate[:-2], _COMPARISONS[predicate[-2:]]
    if name == "arith.cmpi":
        return f"unsigned({a}) {sign} unsigned({b})" if kind == "u" else f"{a} {sign} {b}"
    if (kind == "u") == (sign == "!="):  # what NumPy does with a NaN
        return f"{a} {sign} {b}"
    unordered = f"(({a} != {a}) | ({b} != {b}))"
    return f"({a} {sign} {b}) {'|' if kind == 'u' else '& ~'} {unordered}"


def constant(name, rest):
    if name == "tt.make_range":
        return np.arange(int(_attribute("start", rest)), int(_attribute("end", rest)), dtype=i32)
    [(_, type, points)] = _types(rest) or [((), "i1", False)]
    type = i64 if points else globals()[type]
    if name == "ub.poison":
        return garbage(type)
    text = re.search(r"(?:dense<)?([-+\w.]+)", re.sub(r"\{.*\}", "", rest))[1]
    if text in ("true", "false"):
        return i1(text == "true")
    if text.startswith("0x"):
        return np.dtype(f"u{np.dtype(type).itemsize}").type(int(text, 16)).view(type)
    return type(float(text) if "." in text else int(text))


def spell_fold(name, operands, attributes, types, steps):
    """Of a reduction or a scan, whose region has been written as the function `combine`."""
    shape, axis = _types(types)[0][0], _attribute("axis", attributes)
    arrays = [f"whole({one}, {shape})" for one in operands]
    assert "reverse = true" not in attributes, "the stand-in scans only forwards"
    ufuncs = [ufunc for text, ufunc in _UFUNCS.items() if len(steps) == 1 and text in steps[0]]
    if ufuncs:
        method = "reduce" if name == "tt.reduce" else "accumulate"
        return f"np.{ufuncs[0]}.{method}({arrays[0]}, {axis}, {operands[0]}.dtype),"
    return f"{name.partition('.')[2]}(combine, {axis}, {', '.join(arrays)})"


def reduce(combine, axis, *arrays):
    arrays = [np.moveaxis(one, axis, 0) for one in arrays]
    while len(arrays[0]) > 1:
        arrays = combine(*(one[0::2] for one in arrays), *(one[1::2] for one in arrays))
    return [one[0] for one in arrays]


def scan(combine, axis, *arrays):
    first, *others = zip(*(np.moveaxis(one, axis, 0) for one in arrays), strict=True)
    totals = [first]
    for one in others:
        totals.append(combine(*totals[-1], *one))
    return [np.stack(column, axis) for column in zip(*totals, strict=True)]


def garbage(type):
    """What is undefined is NaN or -1, as fresh memory is."""
    return np.full(8, 0xFF, np.uint8).view(type)[0]


def whole(x, shape):
    return x if x.shape == shape else np.full(shape, x)


def unsigned(x):
    return x.view(f"u{x.itemsize}")


def signed(x):
    return -x.astype(i8) if x.dtype == i1 else x


def saturated(x, type):
    return (np.clip(x, -448, 448) if type is f8E4M3FN else x).astype(type)


def high_word(a, b):
    assert a.dtype == i32
    return (unsigned(a).astype(np.uint64) * unsigned(b) >> 32).astype(i32)


def dot(a, b, total, first, result):
    # In fp64, so that the host's BLAS does not make the result depend on the tile's shape.
    a, b = whole(a, first), whole(b, (*result[:-2], first[-1], result[-1]))
    return (a.astype(f64) @ b.astype(f64) + total).astype(total.dtype)
