import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.measure.suites.plain_numbers import answer_to_division, read_answer

NOTATIONS = {
    0.25: ["1/4", r"$\frac{1}{4}$", r"\dfrac14", "¼", "one quarter", "It is .25 m.", "1/4 or 0.25"],
    1.5: ["1 1/2", "1½", r"1\frac{1}{2}", "one and a half", "one point five"],
    -0.5: [r"-\frac{1}{2}", "-½", "\u22120.5", "negative 0.5", "-$0.50", "It is –0.5 °C."],
    0.00015: ["1.5e-4", "1.5E-04", "1.5 × 10^-4", r"$1.5 \times 10^{-4}$", "1.5×10⁻⁴", "1.5 x 10**-4"],
    1984: ["nineteen eighty-four"],
    0.001: ["1e-3", "10^-3"],
    1945: ["May 1945", "It ended on 8 May 1945.", "The answer is May 8, 1945.", "All 3 have stood since 1945."],
    100: ["100m", "100 km", "100 m²", "100 m/s^2", r"100\,\text{m}^2", "100K", "100%", "one hundred", "100 ± 2"],
    3e6: ["3 million", "three million", "$3M", "3,000,000", "3 000 000", r"3{,}000{,}000", "3000k"],
    42: ["forty-two", "**42**", "`42`", "- 42", "答案是42。", "42 g of H2O", "42, says GPT-4", "42 is the right one."],
    4: [
        "(4)",
        "Each costs 3.5, so I can buy 4",
        "It is 4, not 5.",
        "It is 4 km (2.5 miles).",
        "It rose from 3 to 4.",
        "The answer is 2 + 2 = 4, for 3 people.",
        "The answer is 5. Wait, it is 4.",
        "The answer is 5 at first.\n\n4",
        "There are 4:\n1. Oslo\n2. Lima",
        "1. Take 2 twice.\n2. That makes 4.",
        "Because each of the 2 has 2, there are 4.",
        '{"answer": 4, "confidence": 0.9}',
        "<think>5</think>It is 4.",
    ],
}
NINES = [
    "9",
    "9.0",
    "Nine.",
    "**9**",
    '{"answer": "9"}',
    "81 / 9 = 9",
    "81 ÷ 9 = 9.",
    "81 / 9 = 9, because 9 × 9 = 81.",
    "81 divided by 9 is 9, since 9 times 9 is 81.",
    "81/9 equals 9 as 9 * 9 = 81",
    r"$\frac{81}{9}$ is 9.",
    r"\[ \frac{81}{9} = \boxed{9} \]",
    r"\(81 \div 9 = 9\)",
    "9 (since 9 × 9 = 81)",
    "Nine goes into 81 nine times",
    "Eighty-one divided by nine is nine.",
    "Since 9 × 9 = 81, the quotient is 9.",
    "9 × 9 = 81, so it is 9.",
    "The answer is 9. Indeed, 9 × 9 = 81.",
    "9\n\nMultiplying 9 by 9 gives 81.",
    "It is 9. Check: 9 × 9 = 81.",
    "It's 9, not 81.",
    "9 = 81 / 9",
    "It is 9, since 9×9=81.",
    "It equals 9, which makes sense: 9 nines are 81.",
]


@pytest.mark.parametrize(("text", "value"), [(text, value) for value in NOTATIONS for text in NOTATIONS[value]])
def test_a_number_is_read_as_a_person_reads_it(text, value):
    assert read_answer(text) == value


@pytest.mark.parametrize(
    "text",
    [
        *["", "No one knows.", "It is not 4.", "3,4", "1.2.4", "12:04", "2025-03-04", "3/3/24", "1/0", "1e400"],
        *["4 or 5", "3-4", "3 to 4 hours", "between 3 and 4", "2 + 4", "3x4", "I have 4, so it is 4 km + 3 km"],
        *["3 out of 4", "5 -4", "1/2^3"],
        *[r"\sqrt{4}", "4π", r"\frac{\pi}{4}", "two hundred and four", "four hundred thousand", "9" * 5000],
    ],
    ids=lambda text: text[:30],
)
def test_what_has_no_single_value_is_no_answer(text):
    assert read_answer(text) is None


@pytest.mark.parametrize("text", NINES)
def test_a_right_answer_to_the_division_is_nine(text):
    assert read_answer(text) == answer_to_division(text) == 9


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("There are 9 nines in 81.", 9),
        ("9 is what you get if you divide 81 by 9.", 9),
        ("81 / 9 is 9, remainder 0.", 9),
        ("81 / 9 = 9. Note that 9 × 9 = 81.", 9),
        ("81", 81),
        ("81 / 9 = 81", 81),
        ("81 / 9 = 8, because 8 × 9 = 81.", 8),
        ("The answer is 81, as that is 81 / 9.", 81),
        ("81 / 9", None),
        ("81 / 9 =", None),
        ("Divide by 9 to get the answer.", None),
        (r"\frac{81}{9}", None),
        ("What is eighty-one divided by nine?", None),
        ("What is 81 / 9? Reply with the number only.", None),
    ],
)
def test_the_words_of_the_question_are_no_answer_to_the_division(text, value):
    assert answer_to_division(text) == value


@given(st.text() | st.text("0123456789,.$()-e^/ %\n"))
def test_any_text_gives_a_finite_number_or_none(text):
    value = read_answer(text)
    assert value is None or math.isfinite(value)
