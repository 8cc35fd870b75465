"""When a core holds tokens back, to send several rounds together."""

from engine.core.audit import Auditor
from engine.core.messages import Emitted
from engine.core.outbox import HOLD_SECONDS, Outbox
from tests.simulated import scripts, simulation
from tools.plan.device import Clock


def sent_at(round_seconds, rounds):
    """For each share, the round that made it and the round after which it was sent."""
    clock, found = Clock(), []
    outbox = Outbox(clock)
    for number, shares in enumerate(rounds):
        clock.seconds += round_seconds
        events = [Emitted(key, [number], 0, 0, status, None) for key, status in shares]
        for message in outbox.put(events, steady=True):
            found += [(one.tokens[0], number) for one in message.shares]
    return found


def test_short_rounds_are_sent_together_in_order_and_in_time():
    found = sent_at(0.001, [[(0, 0)]] * 99 + [[(0, 1)]])
    assert [made for made, _ in found] == [*range(100)]
    assert len({sent for _, sent in found}) <= 8
    assert max(sent - made for made, sent in found) * 0.001 < HOLD_SECONDS


def test_longer_rounds_are_each_sent_at_once():
    assert sent_at(0.011, [[(0, 0)]] * 9) == [(n, n) for n in range(9)]


def test_no_first_or_last_token_is_held():
    both = [(0, 0), (1, 0)]
    rounds = [[(0, 0)], [(0, 0)], both, both, [(0, 1), (1, 0)], [(1, 0)], [(1, 2)]]
    assert [sent for _, sent in sent_at(0.001, rounds)] == [0, 2, 2, 2, 4, 4, 4, 4, 6, 6]


def test_what_is_held_is_sent_before_a_new_prompt_is_read():
    run = simulation("off", scripts(2, 0.5, prompt=8))
    auditor = Auditor(run.core, Outbox(lambda: 0.0))
    run.submit()
    assert [len(auditor.step()) for _ in range(3)] == [1, 0, 0]
    run.submit()
    replays, [message] = run.device.replays, auditor.step()
    assert len(message.shares) == 2 and run.device.replays == replays
