"""What a sound server and a weak model may do with text, and what they may not. No real one does so at will."""

import itertools
import time

import pytest

from orchestrator.measure.gate.delivery import KNOWN_TEXT
from orchestrator.measure.gate.evidence import Claims
from orchestrator.measure.gate.text import degeneracy
from tests.support.gating import check, gate
from tests.support.scripted import changing, is_copy, is_count, is_division, right_answer, when


def counted(first, last):
    return ", ".join(map(str, range(first, last + 1)))


def count_changed(change, **more):
    def answer(body):
        right = right_answer(body)
        return right | {"content": change(right["content"])} | more if is_count(body) else right

    return answer


SOUND_COUNTS = {
    "in a code block": lambda count: f"```\n{count}\n```",
    "between remarks": lambda count: f"Here is 1, 2, 3 and so on:\n\n{count}.\n\nIs that all you need?",
    "with a flourish": lambda count: f"[{count}] Done! 😊",
    "in lines": lambda count: count.replace("0, ", "0,\n"),
    "with and": lambda count: ", and ".join(count.rsplit(", ", 1)),
}
TIRED_COUNTS = {
    "stops": lambda count: counted(1, 100),
    "trails off": lambda count: counted(1, 100) + "…",
    "abridges": lambda count: counted(1, 100) + ", ..., 200, 201",
    "explains": lambda count: counted(1, 100) + "\n\n(The list goes on in the same way to the last number.)",
    "skips": lambda count: count.replace(", 101,", ","),
    "repeats a number": lambda count: count.replace(", 101,", ", 100, 101,"),
    "starts again": lambda count: counted(1, 100) + ", " + counted(1, 100),
    "slips once": lambda count: count.replace(", 101,", ", 110,"),
    "abridges in LaTeX": lambda count: counted(1, 100) + r", \ldots, 822",
    "gives up with a smile": lambda count: counted(1, 100) + " ... 😅",
    "gives up in Chinese": lambda count: counted(1, 100) + "\n\n篇幅有限。这里只写到一百。",
    "remarks midway": lambda count: count.replace(", 101,", "\n\nOn to the next hundred: 101,"),
}
BROKEN_COUNTS = {
    "a word": lambda count: count.replace(", 101,", ", the 101,"),
    "a character": lambda count: count.replace(", 101,", ", 1拉1,"),
    "a lost digit": lambda count: count.replace(", 101,", ", 11,"),
    "a lost comma": lambda count: count.replace(", 101, ", ", 101"),
    "two words": lambda count: count.replace(", 101,", ", however the 101,"),
    "a looping word": lambda count: counted(1, 100) + ", " + "the " * 400,
    "zeros": lambda count: counted(1, 100) + ", " + "0" * 5000,
    "random numbers": lambda count: counted(1, 100) + ", " + ", ".join(str(n**3 % 997) for n in range(7, 99)),
    "slashes": lambda count: counted(1, 100) + ", " + "/" * 400,
    "noise": lambda count: counted(1, 100) + ", ardinIndex 拉 _ptr ==> quo voll zeit",
}


@pytest.mark.parametrize("manner", SOUND_COUNTS)
def test_a_whole_count_passes_however_it_is_dressed(scripted, manner):
    result = gate(scripted(answer=count_changed(SOUND_COUNTS[manner])))
    assert check(result, "long_answer").status == "pass"
    assert result.proven[1] == f"an answer of {result.longest_answer_tokens:,} tokens"
    assert 950 < result.longest_answer_tokens < 1050


@pytest.mark.parametrize("manner", TIRED_COUNTS)
def test_a_model_that_tires_proves_what_it_wrote(scripted, manner):
    result = gate(scripted(answer=count_changed(TIRED_COUNTS[manner])))
    assert result.passed
    assert "got to 100 " in check(result, "long_answer").detail
    assert "an answer of 97 tokens" in result.proven


@pytest.mark.parametrize("fault", BROKEN_COUNTS)
def test_a_server_that_breaks_a_count_fails_at_that_place(scripted, fault):
    result = gate(scripted(answer=count_changed(BROKEN_COUNTS[fault])))
    assert result.blockers == ["long_answer"]
    assert "went wrong after 100, at token 98" in check(result, "long_answer").detail
    assert not any("answer" in proof for proof in result.proven)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda count: "", "is empty"),
        (lambda count: "Ω§¶ 紫 @@#$ ^^& setText ]); oulos", "the rest is noise"),
        (lambda count: count.replace(", 51,", ",").replace(", 301,", ", x301,"), "went wrong after 300: 'x301'"),
    ],
)
def test_neither_a_bad_start_nor_a_lapse_hides_a_broken_count(scripted, change, words):
    found = check(gate(scripted(answer=count_changed(change))), "long_answer")
    assert found.status == "fail"
    assert words in found.detail


def test_a_long_answer_that_is_held_back_is_timed_whole(scripted):
    def answer(body):
        time.sleep(0.5 * is_count(body))
        return right_answer(body) | {"tokens": 100 if is_count(body) else None}

    assert gate(scripted(answer=answer)).documents[1].decode_tps < 300


def test_a_refusal_to_count_is_not_tested(scripted):
    result = gate(scripted(answer=when(is_count, content="I only answer questions about the report.")))
    assert result.passed
    assert "long_answer" in result.untested


def test_the_count_follows_the_longest_document_at_once(scripted):
    server = scripted(ctx=131072)
    result = gate(server, prompt_tokens=None)
    assert is_count(server.bodies[-1])
    assert "after XOM (1" in check(result, "long_answer").detail


def test_with_no_tokenizer_only_a_reported_length_is_stated(scripted):
    whole = gate(scripted(answer=when(is_count, tokens=801), extra={"/tokenize": None}))
    assert whole.longest_answer_tokens == 801
    tired = gate(scripted(answer=count_changed(TIRED_COUNTS["stops"]), extra={"/tokenize": None}))
    assert tired.longest_answer_tokens is None


def wording(*contents):
    turns = itertools.cycle(contents)
    return lambda body: {"content": next(turns)} if is_division(body) else right_answer(body)


@pytest.mark.parametrize(
    ("contents", "status"),
    [
        (["9.", "9", "9", "9"], "pass"),  # only the cold reply differs
        (["9.", "9", "It is 9", "So, 9"], "pass"),  # the plain replies vary too
        (["9.", "9"], "fail"),  # streamed one way, and plain the other, every time
        (["99", "9", "9.9.", "9."], "fail"),
    ],
)
def test_rounding_is_told_from_a_stream_that_differs(scripted, contents, status):
    assert check(gate(scripted(answer=wording(*contents))), "stream_agreement").status == status


def test_reasoning_is_compared_too(scripted):
    def answer(body):
        return right_answer(body) | {"reasoning": "Ninenines." if body["stream"] else "Nine nines."}

    assert (
        "the streamed reasoning has lost its spaces" in check(gate(scripted(answer=answer)), "stream_agreement").detail
    )


@pytest.mark.parametrize(
    ("copy", "status"),
    [
        (f"```\n{KNOWN_TEXT}\n```", "pass"),
        ("Hello, how can I help?", "warn"),
        (KNOWN_TEXT.encode("ascii", "replace").decode(), "fail"),
        (KNOWN_TEXT.replace(" ", ""), "fail"),
        (KNOWN_TEXT.replace("<", "&lt;"), "fail"),
        (KNOWN_TEXT * 2, "fail"),
    ],
)
def test_where_nothing_forces_a_text_the_model_copies_it(scripted, copy, status):
    assert check(gate(scripted(answer=when(is_copy, content=copy))), "exact_text").status == status


def test_a_server_that_refuses_grammars_is_asked_for_a_copy(scripted):
    refuses = when(lambda body: "grammar" in body or "response_format" in body, fault=400)
    assert "(copied)" in check(gate(scripted(answer=refuses)), "exact_text").detail


@pytest.mark.parametrize("thought", ["User: asks for a sum. Café, naïve, 你好, €5 — “so”.", "Voilà\xa0: été\xa0»"])
def test_sound_text_is_not_garbled(scripted, thought):
    assert gate(scripted(answer=changing(reasoning=thought))).passed


def test_a_long_loop_is_found_wherever_it_starts():
    sound = " ".join(map(str, range(3000)))
    piece = " ".join(map(str, range(5000, 5300)))
    assert degeneracy(sound + piece * 3) is None
    assert "repeats the 1,499 characters" in degeneracy(sound + piece * 5 + sound)


@pytest.mark.parametrize(
    ("ceiling_tps", "cached_token_s", "status"), [(40, 0, "warn"), (30, 0, "skipped"), (40, 1e-5, "skipped")]
)
def test_a_speed_far_below_the_bandwidths_limit_is_named(scripted, ceiling_tps, cached_token_s, status):
    server = scripted(answer=changing(reasoning="Let me see.", timings={"predicted_per_second": 16}))
    found = check(gate(server, Claims(decode_ceiling_tps=ceiling_tps, cached_token_s=cached_token_s)), "decode_speed")
    assert found.status == status
    assert ("40% of the 40 that the bandwidth allows" in found.detail) == (status == "warn")


@pytest.mark.parametrize(
    "said", ["81 / 9 = 9, because 9 \xd7 9 = 81.", r"$\frac{81}{9}$ is 9.", "It is 9. Let me know if you have 1 more!"]
)
def test_a_right_answer_in_other_words_passes_the_gate(scripted, said):
    assert gate(scripted(answer=when(is_division, content=said))).passed
