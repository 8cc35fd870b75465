"""The Python API, and the chat at a terminal that is built on it."""

import asyncio
import os
import pty
import shutil
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from engine import AsyncEngine, Engine, RequestError, UserError
from graphs.build import upkeep
from tests.checkpoints import build, write_reciter
from tests.driving import ENGINE, eventually, serve_lines

ASK = {"max_tokens": 30, "seed": 4, "ignore_eos": True, "logit_bias": {5: 1.5}}


@pytest.fixture(scope="module")
def engine(bundle):
    with Engine(bundle.path, threads=1) as engine:
        yield engine


def children():
    tasks = Path("/proc/self/task").iterdir()
    try:
        return {int(pid) for task in tasks for pid in (task / "children").read_text().split()}
    except (FileNotFoundError, ProcessLookupError):  # a thread ended, and another has its children
        return children()


def test_generate_and_stream_give_what_the_line_protocol_gives(engine, bundle):
    line = ASK | {"id": 0, "messages": [{"role": "user", "content": "Hi"}]}
    [served] = serve_lines(bundle.path, [line], "--policy", "off")[0]
    with ThreadPoolExecutor(6) as threads:
        answers = list(threads.map(lambda _: engine.generate("Hi", **ASK), range(6)))
    chunks = list(engine.stream(line["messages"], **ASK))
    assert {one.text for one in answers} == {"".join(c.text for c in chunks)} == {served["text"]}
    assert chunks[-1].completion.token_ids == served["token_ids"] and not chunks[0].completion


def test_mistakes_raise_and_the_engine_goes_on(engine, tmp_path):
    for options, named in [({"top_q": 1}, "top_q"), ({"regex": "("}, "regex")]:
        with pytest.raises(RequestError, match=named):
            engine.generate("Hi", **options)
    assert len(engine.generate(prompt="a", **ASK).token_ids) == 30
    with pytest.raises(UserError, match="not a bundle"):
        Engine(tmp_path)


def in_flight(engine):
    return len(engine._front._generator._in_flight)


def test_a_list_of_any_kind_of_prompt_is_answered_in_order(engine):
    lists = {
        "messages": ["a", [{"role": "user", "content": "b"}], "c"],
        "prompt": ("a", "b"),
        "prompt_ids": [[5], [6, 7]],
    }
    for name, given in lists.items():
        alone = [engine.generate(**{name: one}, **ASK).token_ids for one in given]
        assert [one.token_ids for one in engine.generate(**{name: given}, **ASK)] == alone
        assert alone[0] != alone[1]
    assert engine.generate([]) == [] and len(engine.generate(["a"], **ASK)) == 1


def test_a_prompt_that_fails_is_named_and_ends_its_list_unless_errors_are_wanted(engine):
    prompts = ["a", "a" * 600, "b"]
    with pytest.raises(RequestError, match="prompt 1: the prompt has"):
        engine.generate(prompts)
    first, error, last = engine.generate(prompts, return_exceptions=True, **ASK)
    assert error.code == "context_too_long" and len(first.token_ids + last.token_ids) == 60
    with pytest.raises(RequestError, match=r"prompt \d+: `regex`"):  # which only the core finds
        engine.generate(["a"] * 50, regex="(")
    eventually(lambda: not in_flight(engine))
    with pytest.raises(RequestError, match="empty"):
        engine.generate(prompt_ids=[])


def test_a_model_is_built_once_and_held_and_a_list_may_be_longer_than_the_queue(
    target, bundle, tmp_path, monkeypatch, capfd
):
    monkeypatch.setenv("DRAFTGRAPH_CACHE", str(tmp_path))
    (template := tmp_path / "template").write_text("{{ messages[0].content }}")
    options = {"threads": 1, "batch": [2], "k": (0,), "max_context": 64, "max_queue": 0}

    def is_free():
        [entry] = [one for one in upkeep.entries() if one.bundle]
        with upkeep.unless_in_use(entry) as free:
            return free

    with Engine(target, **options) as engine:
        answers = engine.generate(prompt=["a"] * 20, **ASK)
        assert not is_free() and "Storing the target" in capfd.readouterr().err
    with Engine(str(target), chat_template=template, **options) as engine:
        assert [one.text for one in answers] == [engine.generate("a", **ASK).text] * 20
    assert is_free() and not capfd.readouterr().err
    with pytest.raises(UserError, match="already built"):
        Engine(bundle.path, draft=target)
    with pytest.raises(TypeError, match="bacth"):
        Engine(target, bacth=[2])


def test_the_async_engine_answers_alike_and_a_cancelled_task_ends_its_requests(engine, bundle):
    expected, before = engine.generate("Hi", **ASK).token_ids, children()

    async def streamed(engine):
        return [token async for chunk in engine.stream("Hi", **ASK) for token in chunk.token_ids]

    async def use():
        async with AsyncEngine(bundle.path, threads=1) as engine:
            calls = engine.generate("Hi", **ASK), engine.generate(["Hi"], **ASK), streamed(engine)
            one, [listed], tokens = await asyncio.gather(*calls)
            assert one.token_ids == listed.token_ids == tokens == expected
            with pytest.raises(RequestError, match="regex"):
                await engine.generate("Hi", regex="(")

            [core], inner = children() - before, engine._opening.result()
            os.kill(core, signal.SIGSTOP)  # so that nothing ends of itself
            calls = engine.generate(["Hi"] * 3), streamed(engine)
            tasks = [*map(asyncio.create_task, calls)]
            await asyncio.to_thread(eventually, lambda: in_flight(inner) == 4)
            for task in tasks:
                task.cancel()
            await asyncio.to_thread(eventually, lambda: not in_flight(inner))
        with pytest.raises(RequestError, match="closed"):
            await engine.generate("Hi")
        with pytest.raises(UserError, match="no policy"):
            async with AsyncEngine(bundle.path, policy="none"):
                pass

    asyncio.run(use())
    assert children() == before


@pytest.mark.parametrize("code", ["shutdown", "core_died"])
def test_a_stream_hears_when_its_engine_ends(code, bundle, tmp_path):
    before, copy = children(), shutil.copytree(bundle.path, tmp_path / "b")
    with Engine(copy, threads=1) as engine, ThreadPoolExecutor() as threads:
        [core] = children() - before
        os.kill(core, signal.SIGSTOP)
        waiting = threads.submit(engine.generate, "Hi")
        shutil.rmtree(copy)  # so that no other core can start
        engine.close() if code == "shutdown" else os.kill(core, signal.SIGKILL)
        assert waiting.exception(60).code == code
        with pytest.raises(RequestError):
            engine.generate("Hi")
    assert children() == before


def test_a_terminal_gets_a_chat_that_remembers_and_shows_no_control_codes(tmp_path):
    model = write_reciter(tmp_path / "model", "\nok\x1b!<|end|>")
    bundle, (ours, theirs) = build(model, tmp_path / "bundle", max_context=64), pty.openpty()
    command = [ENGINE, "serve", bundle.path, "--threads", "1"]
    ends = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    with subprocess.Popen(command, **ends, env=os.environ | {"TERM": "dumb"}) as server:

        def say(line):
            os.write(ours, line.encode())
            shown = b""
            while not shown.endswith(b"> "):
                shown += os.read(ours, 1000)
            return shown.decode()

        try:
            assert "ready" in say("")
            replies = [say(line + "\n") for line in ("a", "b", "c", "x" * 70, "/clear", "d")]
            os.write(ours, b"\x04")
            assert server.wait(60) == 0
        finally:
            server.kill()
    assert ["ok!" in reply for reply in replies] == [True, True, True, False, False, True]
    assert ["forgotten" in reply for reply in replies] == [False, False, True, False, False, False]
    assert "error: the prompt has" in replies[3]
