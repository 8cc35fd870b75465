from hypothesis import given
from hypothesis import strategies as st

from engine.proposers.lookup import Lookup
from engine.request import Request, Submit
from graphs.sampling import Sampling


def lookup_of(tokens, prompt_length):
    request = Request(Submit(0, tokens[:prompt_length], Sampling(max_tokens=1)), 2**20, (0, 0))
    request.tokens, request.length = tokens, len(tokens)
    return Lookup(request, 8)


def longest_repeated_suffix(tokens):
    def repeats(size):
        return any(tokens[end - size : end] == tokens[-size:] for end in range(size, len(tokens)))

    return max((size for size in range(1, len(tokens)) if repeats(size)), default=0)


@given(st.lists(st.integers(0, 3), min_size=1, max_size=40), st.integers(1, 10))
def test_a_match_is_real_and_the_longest_up_to_three(text, prompt):
    tokens = text[:prompt]
    lookup = lookup_of(tokens, len(tokens))
    for token in text[prompt:]:
        tokens.append(token)
        match, source = lookup.cue(len(tokens)), lookup.source
        assert min(match, 3) == min(longest_repeated_suffix(tokens), 3)
        assert not match or tokens[source - match : source] == tokens[-match:]
        assert source < len(tokens)


@given(st.lists(st.integers(0, 9), min_size=12, max_size=12), st.randoms(use_true_random=True))
def test_a_long_prompt_is_indexed_whole(answer, random):
    tokens = [random.randrange(10) for _ in range(200)] + list(range(100, 250))
    lookup = lookup_of(tokens, len(tokens))
    for token in answer:
        tokens.append(token)
        match, source = lookup.cue(len(tokens)), lookup.source
        assert tokens[source - match : source] == tokens[len(tokens) - match :]
        assert match >= 3 or bytes(tokens[-match - 1 :]) not in bytes(tokens[:-1])


def test_a_copy_is_followed_past_an_edit_and_scored_without_being_drafted():
    tokens = list(range(30))
    lookup = lookup_of(tokens, 30)
    tokens += [0, 1, 2, 3, 99, 5, 6]
    assert lookup.cue(len(tokens)) == 2 and lookup.draft(3) == [7, 8, 9]
    assert lookup.history.accepted[:4] == [2, 1, 1, 0] and lookup.history.rejected[3] == 1


def test_a_pattern_that_reaches_the_end_is_taken_to_go_on():
    lookup = lookup_of([9, 1, 2, 1, 2], 5)
    assert lookup.draft(5) == [1, 2, 1, 2, 1]


def test_a_token_costs_the_same_few_reads_however_long_the_text():
    class Counted(list):
        reads = 0

        def __getitem__(self, index):
            Counted.reads += 1
            return super().__getitem__(index)

    tokens = Counted((index * index) % 7 + index % 1000 // 999 for index in range(20_000))
    lookup_of(tokens, 10_000).cue(len(tokens))
    assert Counted.reads <= 4 * len(tokens)
