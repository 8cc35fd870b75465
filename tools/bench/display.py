"""Prints a benchmark's report."""

from tools.bench.report import ArmReport, Percentiles, Ratio, Report
from tools.tables import print_table


def _number(value: float | None, form: str = ".1f") -> str:
    return "-" if value is None else format(value, form)


def _spread(times: Percentiles | None) -> str:
    if times is None:
        return "-"
    return " / ".join(
        f"{ms:.0f}" if ms >= 100 else f"{ms:.3g}" for ms in (times.p50, times.p95, times.p99)
    )


def _ratio(arm: ArmReport, ratio: Ratio | None) -> str:
    if ratio is None or arm.policy == arm.baseline:
        return "-"
    return f"{ratio.value:.2f}" + (f" ({ratio.low:.2f} to {ratio.high:.2f})" if ratio.low else "")


def print_report(report: Report) -> None:
    for concurrency in dict.fromkeys(arm.concurrency for arm in report.arms):
        arms = [arm for arm in report.arms if arm.concurrency == concurrency]
        figures = [_figures(arm) for arm in arms]
        title = (
            f"Concurrency {concurrency}: {arms[0].requests} requests, {report.machine}, "
            f"{arms[0].bandwidth_gb_per_s:.1f} GB/s measured"
        )
        rows = [[name, *(column[name] for column in figures)] for name in figures[0]]
        print_table(title, ["", *(arm.policy for arm in arms)], rows)


def _figures(arm: ArmReport) -> dict[str, str]:
    categories = arm.decode_tokens_per_s_by_category
    reached = [rate for rate in arm.acceptance_by_depth if rate is not None]
    return {
        "decode, tokens/s": _number(arm.decode_tokens_per_s),
        f"  over {arm.baseline} (95%)": _ratio(arm, arm.decode_ratio),
        **{
            f"  on {name}": _number(speed)
            for name, speed in categories.items()
            if len(categories) > 1
        },
        "goodput, tokens/s": _number(arm.goodput_tokens_per_s),
        f"  over {arm.baseline} (95%) ": _ratio(arm, arm.goodput_ratio),
        "TTFT ms, p50 / 95 / 99": _spread(arm.ttft_ms),
        "ms a token": _spread(arm.time_per_token_ms),
        "gap ms": _spread(arm.gap_ms),
        "acceptance by depth": " ".join(f"{rate:.2f}" for rate in reached) or "-",
        "rounds by K": " ".join(f"{k}:{rounds}" for k, rounds in arm.rounds_by_k.items()),
        "GB/s": f"{_number(arm.gb_per_s)} ({_number(arm.bandwidth_share, '.0%')})",
        "same tokens": "yes" if arm.same_tokens else "NO",
    }
