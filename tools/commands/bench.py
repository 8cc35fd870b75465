"""`engine bench`"""

import contextlib
from pathlib import Path

import click

from engine.control.names import read_policy, split_policies
from engine.text.prompts import Prompts
from graphs.build.prepared import prepare, retake_profile
from graphs.bundle.source import Bundle
from graphs.sampling import Sampling
from graphs.storage import write_whole
from tools.bench.arms import Arm, MeteredCore, interleave, new_core
from tools.bench.display import headline, tables
from tools.bench.prompts import Workload, seeded_jobs, workload_flags
from tools.bench.report import (
    FORMAT_VERSION,
    ArmReport,
    Figures,
    Report,
    Verdict,
    figures_of,
    judge,
    summarise,
)
from tools.bench.rival import Rival
from tools.flags import (
    COUNT,
    bundle_argument,
    kv_tokens_flag,
    list_option,
    option,
    output_option,
    saves_report,
    threads_flag,
)
from tools.load.generator import Job, ServerTarget, run_load
from tools.page import render
from tools.progress import show_progress
from tools.tables import model_names, print_table


@click.command()
@bundle_argument
@workload_flags
@option("--policies", str, "off,adaptive", "Compared with `off`, or with the first.")
@list_option("--concurrency", "1", "Requests in flight.")
@option("--repeats", COUNT, 1, "Passes over the prompts.")
@click.option(
    "--against",
    multiple=True,
    metavar="[NAME=]URL",
    help="An OpenAI-compatible server with the same tokenizer, to race. May be repeated.",
)
@click.option("--against-model", metavar="ID", help="[default: the first that a server lists]")
@output_option("html", "Also write the report here, as a page.")
@saves_report
@kv_tokens_flag
@threads_flag
def bench(
    bundle: Bundle,
    workload: Workload,
    policies: str,
    concurrency: list[int],
    repeats: int,
    against: tuple[str, ...],
    against_model: str | None,
    html_path: Path | None,
    kv_tokens: int | None,
    threads: int,
) -> Report:
    """Measure latency and goodput under each policy, with the arms interleaved."""
    spec, names = bundle.spec, split_policies(policies)
    for name in names:
        read_policy(name, spec)
    if not all(1 <= level <= 4096 for level in concurrency):
        raise click.BadParameter("each must be from 1 to 4096", param_hint="--concurrency")
    servers = _rivals(against, against_model, names, Prompts(bundle))
    prompts, _, max_tokens, temperature = workload
    work = seeded_jobs(bundle, workload.read(bundle), max_tokens, temperature)
    # Untimed, so that nobody pays for the first touch of memory. It is no prompt of the benchmark,
    # which a rival would then find in its cache.
    warm_up = [Job(work[0].prompt[:1], Sampling(max_tokens=2))]
    for server in servers:
        run_load(ServerTarget([server.complete]), warm_up)

    reports: list[ArmReport] = []
    rival_reports: list[Figures] = []
    verdicts: list[Verdict] = []
    with show_progress() as progress:
        retake_profile(bundle, threads, progress)
        prepared = prepare(bundle, threads, progress)
        runner, profile = prepared.load(kv_tokens), prepared.profile

        def new_target(policy: str) -> MeteredCore:
            """All share a device, and each leaves it empty for the next."""
            return MeteredCore(new_core(prepared, runner, policy), spec)

        with contextlib.closing(runner.device):
            run_load(new_target("off"), warm_up)
            for level in dict.fromkeys(concurrency):
                arms = [Arm(name, level, new_target(name)) for name in names]
                rivals = [Arm(s.name, level, ServerTarget([s.complete] * level)) for s in servers]
                probe = runner.device.bandwidth
                bandwidths = interleave([*arms, *rivals], work, repeats, probe, progress)
                baseline = next((arm for arm in arms if arm.name == "off"), arms[0])
                reports += [summarise(arm, baseline, bandwidths, rivals) for arm in arms]
                rival_reports += map(figures_of, rivals)
                verdicts.append(judge([*arms, *rivals], baseline))
    report = Report(
        format_version=FORMAT_VERSION,
        bundle=bundle.manifest.id,
        models=model_names(spec),
        derived=profile.derived,
        machine=profile.machine,
        threads=threads,
        prompts=prompts.name if prompts else "built-in",
        max_tokens=max_tokens,
        temperature=temperature,
        arms=reports,
        rivals=rival_reports,
        verdicts=verdicts,
    )
    shown, headlines = [*tables(report)], [*map(headline, verdicts)]
    click.echo("\n".join(headlines) + "\n")
    for table in shown:
        print_table(*table)
    if html_path:
        from tools.bench.chart import draw  # matplotlib is slow to import

        charts = {"speeds": draw([report])}
        page = render("bench/report.html", charts, report=report, headlines=headlines, tables=shown)
        write_whole(html_path, page)
    return report


def _rivals(
    against: tuple[str, ...], model: str | None, policies: list[str], encoder: Prompts
) -> list[Rival]:
    def count(text: str) -> int:
        return len(encoder.tokenizer.encode(text, add_special_tokens=False))

    if model and not against:
        raise click.UsageError("--against-model needs --against")
    servers = [Rival(given, model, count) for given in against]
    names = [*policies, *(server.name for server in servers)]
    if twice := next((name for name in names if names.count(name) > 1), None):
        raise click.UsageError(f"two arms are called {twice!r}; name one, as in --against NAME=URL")
    return servers
