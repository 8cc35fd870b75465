"""Rollbacks and deploys under load, with real cores."""

import asyncio
import itertools
import os
import random
import signal
import weakref

import pytest
from msgspec.structs import replace

from engine.core.messages import AskStats, Level
from engine.release import store
from engine.release.guards import Guards
from engine.release.orders import Deploy, GetStatus, Promote, Rollback, Speculation, execute
from engine.release.state import ROLLBACKS, Plan
from engine.server.protocol import parse_request
from engine.text.errors import RequestError
from engine.text.request import Request
from graphs.errors import UserError
from graphs.sampling import Sampling
from tests.checkpoints import build, write_checkpoint
from tests.driving import generate, make_core
from tests.engine.streams import REQUESTS, answers
from tests.release.making import make_release, moves, with_server, write_evidence

SHORT = Request(prompt="ab", max_tokens=12, ignore_eos=True, seed=1)


def order(deployment, what):
    return execute(deployment, what, operator=True)


@pytest.fixture(scope="module")
def undisturbed(bundle, releases):
    async def scenario(generator, deployment):
        deployment.withdraw(Level.TARGET_ONLY)
        return list(map(uncached, await answers(generator, REQUESTS)))

    return with_server(bundle, releases[0], scenario)


def uncached(answer):
    text, last = answer
    return text, last | {"usage": last["usage"] | {"cached_tokens": None}}


@pytest.mark.parametrize("seed", range(3))
def test_no_level_and_no_kill_at_a_random_moment_changes_a_byte(
    seed, bundle, releases, undisturbed
):
    chance, deltas, under_load = random.Random(seed), asyncio.Semaphore(0), []
    steps = [*ROLLBACKS[:4], "on", *chance.sample(ROLLBACKS[:4], 1), "PRIOR_RELEASE"]
    steps.insert(chance.randrange(len(steps)), "kill")

    async def disturb(deployment):
        for step in steps:
            while not deltas.locked():
                await deltas.acquire()
            for _ in range(chance.randrange(1, 60)):
                await deltas.acquire()
            if step == "kill":
                os.kill((await deployment.ask(AskStats())).core_pid, signal.SIGKILL)
            elif step == "on":
                await order(deployment, Speculation(True))
            else:
                level = deployment.active.core.level
                stats = (await order(deployment, Rollback(step))).stats
                under_load.append(stats.running)
                if step != "PRIOR_RELEASE":
                    assert stats.level.depth == max(Level(step).depth, level.depth)

    async def scenario(generator, deployment):
        disturbing = asyncio.create_task(disturb(deployment))
        for last in itertools.chain(iter(disturbing.done, True), [True]):
            found = await answers(generator, REQUESTS, deltas.release)
            assert list(map(uncached, found)) == undisturbed, last
        await disturbing
        assert deployment.active.version.id == releases[0].id and deployment.restarts <= 1
        assert deployment.reasons["core_crashed"] == 1
        return moves(deployment)

    walk = list(ROLLBACKS[:4])
    expected = ["ENABLED", *walk, "ENABLED", *walk, "PRIOR_RELEASE", "ENABLED"]
    assert with_server(bundle, releases[1], scenario) == expected
    assert any(under_load)


def test_unloading_lets_go_of_the_draft_s_weights_and_pool(bundle):
    core = make_core(bundle, "fixed:3")
    device, request = core.runner.device, ([5, 6], Sampling(max_tokens=20))
    expected = generate(core, [request])
    held = [weakref.ref(one) for one in (device._packed_draft.memory, device.arrays["draft.pool"])]
    core.move_to(Level.UNLOADED)
    assert [one() for one in held] == [None, None] and generate(core, [request]) == expected


def test_after_unloading_only_a_new_core_speculates_again(bundle, releases):
    async def scenario(generator, deployment):
        await answers(generator, [SHORT])
        unloaded = (await order(deployment, Rollback("UNLOADED"))).stats
        await answers(generator, [SHORT])
        assert (await deployment.ask(AskStats())).reached_by_depth == unloaded.reached_by_depth
        with pytest.raises(RequestError, match="unloaded"):
            deployment.set_speculation(True)
        await order(deployment, Speculation(True))
        await answers(generator, [SHORT])
        again = await deployment.ask(AskStats())
        assert again.core_pid != unloaded.core_pid and again.reached_by_depth[0]

    with_server(bundle, releases[0], scenario)


def test_a_deploy_is_bounded_waits_for_promotion_and_outlives_restarts(bundle, releases, tmp_path):
    (old, new), journal = releases, tmp_path / "journal"
    plan = Plan(shadow=2, canary=6, share=0.5, margin=100, full=3)

    async def until(generator, reached):
        while not reached():
            await answers(generator, [SHORT])

    async def begin(generator, deployment):
        await order(deployment, Deploy(new.id[:6], plan))
        with pytest.raises(RequestError, match="shadow is at 0 of 2"):
            await order(deployment, Promote())
        with pytest.raises(RequestError, match="under way"):
            await order(deployment, Deploy(new.id, plan))
        await until(generator, lambda: deployment.candidate.rollout.stage == "canary")
        await until(generator, lambda: deployment.candidate.rollout.verdict)
        before = (await deployment.candidate.instance.read()).tokens
        await answers(generator, [SHORT] * 8)
        assert (await deployment.candidate.instance.read()).tokens == before

    async def finish(generator, deployment):
        held = (await order(deployment, GetStatus())).deploy
        assert (held.stage, held.verdict, held.seat.version.id) == ("canary", "passed", new.id)
        await order(deployment, Promote())
        await until(generator, lambda: deployment.candidate is None)
        await order(deployment, Rollback("PROPOSER_QUIESCED"))

    async def look(generator, deployment):
        return await order(deployment, GetStatus())

    with_server(bundle, old, begin, journal)
    with_server(bundle, old, finish, journal)
    status = with_server(bundle, old, look, journal)
    assert (status.active.version.id, status.stats.level) == (new.id, Level.PROPOSER_QUIESCED)
    assert [version.id for version in status.prior] == [old.id]


def test_requests_stay_with_the_release_that_began_them(bundle, releases, tmp_path):
    other = build(write_checkpoint(tmp_path / "model", seed=1), tmp_path / "b", max_context=512)
    new = make_release(other, tmp_path / "store", "off")
    request = replace(SHORT, max_tokens=30, prompt_logprobs=0)  # it is submitted in two parts

    async def scenario(generator, deployment):
        [by_old] = await answers(generator, [request])
        await order(deployment, Deploy(str(new.path), Plan(shadow=1, canary=0, full=0)))
        while deployment.candidate.rollout.stage == "shadow":  # other weights are not compared
            await answers(generator, [SHORT])
        old = deployment.active
        begun = generator.start(generator.jobs.make(request), lambda *_: None)
        deployment.promote(force=False)
        [by_new] = await answers(generator, [request])
        assert begun.answer.tokens == by_old[1]["token_ids"] != by_new[1]["token_ids"]
        while deployment.retiring:
            await asyncio.sleep(0.01)
        assert old.core._link._process.poll() is not None

    with_server(bundle, releases[0], scenario)


def test_a_deploy_that_cannot_start_or_crashes_leaves_the_old_release(bundle, releases, tmp_path):
    old, new = releases
    (template := tmp_path / "t.jinja").write_text("{{ messages }}")
    model = write_checkpoint(tmp_path / "model")
    other = build(model, tmp_path / "b", max_context=64, chat_template=str(template))
    alien = make_release(other, tmp_path / "store", "off")
    refusals = {
        "more memory than is free": Deploy(new.id, kv_tokens=2**40),
        "already serving": Deploy(old.id),
        "no release": Deploy("ffff0"),
        "another chat template": Deploy(str(alien.path)),
        "no deploy": Promote(),
        "no prior release": Rollback("PRIOR_RELEASE"),
    }

    async def scenario(generator, deployment):
        for message, what in refusals.items():
            with pytest.raises(RequestError, match=message):
                await order(deployment, what)
        assert moves(deployment) == ["ENABLED"]
        expected = await answers(generator, [SHORT])
        full = await order(deployment, Deploy(new.id, Plan(shadow=0, canary=0, auto=True)))
        assert full.deploy.stage == "full"
        os.kill(full.stats.core_pid, signal.SIGKILL)
        assert await answers(generator, [SHORT]) == expected  # by the core that replaced it
        assert deployment.candidate is None and deployment.active.version.id == old.id
        last = deployment.journal.events[-1]
        assert (last.release, last.after, last.cause.reason) == (new.id, "aborted", "core_crashed")

    with_server(bundle, old, scenario)


def test_a_deploy_changes_the_longest_context_and_a_restart_keeps_that(
    bundle, target, releases, tmp_path
):
    shorter = build(target, tmp_path / "b", batch=(2,), k=(0,), max_context=64)
    new, journal = make_release(shorter, tmp_path / "store", "off"), tmp_path / "journal"
    long = replace(SHORT, prompt="a" * 100)
    crossing = replace(SHORT, prompt="a" * 60)  # its answer passes the shorter context

    async def reads_long(generator):
        """In the front, and in a worker."""
        line = b'{"prompt": "%s"}' % (b"a" * 100)
        reads = [generator.reader.read(parse_request, (1, line), size) for size in (1, 9999)]
        found = await asyncio.gather(*reads, return_exceptions=True)
        [code] = {getattr(one, "code", None) for one in found}
        return code != "context_too_long"

    async def shorten(generator, deployment):
        expected, read_before = await answers(generator, [long]), generator.jobs.make(long)
        plan = Plan(shadow=1, canary=1, share=0.5, full=0)
        await order(deployment, Deploy(str(new.path), plan))
        assert "from 512 to 64" in deployment.journal.events[-1].cause.detail
        await answers(generator, [long])
        assert not deployment.candidate.rollout.done and not deployment.active.shadow.pairs
        while deployment.candidate.rollout.stage == "shadow":
            await answers(generator, [crossing])
        for _ in range(3):  # the canary is given none that it could not hold
            assert uncached((await answers(generator, [long]))[0]) == uncached(expected[0])
        assert await reads_long(generator)
        deployment.promote(force=True)
        assert deployment.active.version.id == new.id and not await reads_long(generator)
        with pytest.raises(RequestError, match="64"):
            generator.start(read_before, print)

    async def lengthen(generator, deployment):
        assert not await reads_long(generator)
        await order(deployment, Rollback("PRIOR_RELEASE"))
        assert await reads_long(generator)
        assert len((await answers(generator, [long]))[0][1]["token_ids"]) == 12

    with_server(bundle, releases[0], shorten, journal)
    with_server(bundle, releases[0], lengthen, journal)


def test_a_deploy_that_skips_the_speed_gate_says_so_and_outlives_slow_drafts(
    bundle, releases, tmp_path, monkeypatch
):
    slow = write_evidence(tmp_path / "e.json", bundle, passed=False, only_slow=True)
    reports = [slow, write_evidence(tmp_path / "f.json", bundle, kind="faults")]
    with pytest.raises(UserError, match="add --skip-speed-gate"):
        store.create(bundle, reports, None, tmp_path / "store")
    new = store.create(bundle, reports, None, tmp_path / "store", skip_speed_gate=True)
    write_evidence(slow, bundle, passed=False)
    with pytest.raises(UserError, match=r"cannot back a release$"):
        store.create(bundle, reports, None, tmp_path / "store", skip_speed_gate=True)

    async def scenario(generator, deployment):
        plan = Plan(0, 0, full=10**6, auto=True, skip_speed_gate=True)
        await order(deployment, Deploy(str(new.path), plan))
        monkeypatch.setattr("engine.release.guards.speedup", lambda before, after: 0.5)
        while deployment.candidate.instance.core.level == Level.ENABLED:
            await answers(generator, [SHORT])
        assert deployment.candidate.instance.cooling

    journal = tmp_path / "journal"
    with_server(bundle, releases[0], scenario, journal, Guards(window_seconds=0.05, dwell=2))
    for said in ('"speed_gate_skipped"', "did not pass the speed gate", '"skip_speed_gate":true'):
        assert said in journal.read_text()


def test_the_guards_on_speed_judge_a_deploy_only_at_full_traffic(bundle, releases, monkeypatch):
    async def scenario(generator, deployment):
        await order(deployment, Deploy(releases[1].id, Plan(10**6, 10**6, margin=100, full=10**6)))
        monkeypatch.setattr("engine.release.guards.speedup", lambda before, after: 0.5)
        for _ in ("shadow", "canary"):
            windows = len(deployment.history) + 4
            while len(deployment.history) < windows:
                await answers(generator, [SHORT])
            assert not deployment.reasons["goodput_below_plain"]
            deployment.promote(force=True)
        while deployment.candidate:
            await answers(generator, [SHORT])
        return [e for e in deployment.journal.events if e.after == "aborted"]

    [end] = with_server(bundle, releases[0], scenario, guards=Guards(window_seconds=0.05, dwell=2))
    assert (end.before, end.cause.reason) == ("full", "goodput_below_plain")


def test_a_guard_rests_speculation_records_why_and_tries_again(bundle, releases, monkeypatch):
    monkeypatch.setattr("engine.release.guards.speedup", lambda before, after: 0.5)

    async def scenario(generator, deployment):
        while not deployment.reasons["goodput_below_plain"]:
            await answers(generator, [SHORT])
        assert deployment.active.state.cooling
        while not deployment.reasons["rested"]:
            await asyncio.sleep(0.01)
        return [event for event in deployment.journal.events if event.before != event.after]

    guards = Guards(window_seconds=0.05, dwell=3)
    events = with_server(bundle, releases[0], scenario, guards=guards)
    assert [event.after for event in events] == ["ENABLED", "DRAINING", "TARGET_ONLY", "ENABLED"]
    event, subject = events[2], releases[0].manifest.subject
    assert (event.release, event.profile, event.epoch) == (releases[0].id, subject.profile, 3)
    assert (event.cause.observed, event.cause.threshold, event.before) == (0.5, 0.9, "DRAINING")
