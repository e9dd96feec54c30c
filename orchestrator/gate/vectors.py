"""The short gate for embedding and rerank models: can it tell a related text from an unrelated one?"""

import math

from orchestrator.endpoint.client import Client
from orchestrator.endpoint.vectors import embed, rerank
from orchestrator.gate.values import Finding

# A query, a text that answers it, and one that does not.
TRIPLES = (
    (
        "How much revenue did the company report?",
        "The company reported revenue of $4 billion.",
        "Knead the dough well.",
    ),
    ("What is the capital of France?", "Paris is the capital of France.", "Tighten each bolt with a torque wrench."),
    ("How do bees make honey?", "Bees make honey from the nectar of flowers.", "The bond matures in ten years."),
    (
        "Why does the server run out of memory?",
        "The server's cache uses all of its memory.",
        "She sang two folk songs.",
    ),
)
_SAME = 0.99


def cosine(first: list[float], second: list[float]) -> float:
    lengths = math.hypot(*first) * math.hypot(*second)
    return sum(a * b for a, b in zip(first, second, strict=False)) / lengths if lengths else math.nan


def gather(client: Client, kind: str) -> tuple[list[list[float] | None], list[float] | None]:
    """For each triple the scores of its two texts, and the first triple's again in the other order."""

    def scores(query: str, texts: list[str]) -> list[float] | None:
        if kind == "rerank":
            return rerank(client, query, texts)
        vectors = embed(client, [query, *texts])
        if vectors is None or len(set(map(len, vectors))) > 1:
            return None
        return [cosine(vectors[0], vector) for vector in vectors[1:]]

    return [scores(query, texts) for query, *texts in TRIPLES], scores(TRIPLES[0][0], [TRIPLES[0][2], TRIPLES[0][1]])


def usable(scores: list[list[float] | None]) -> list[list[float]]:
    return [pair for pair in scores if pair and all(map(math.isfinite, pair))]


def judge(scores: list[list[float] | None], reversed_first: list[float] | None, floor: float) -> dict[str, Finding]:
    good = usable(scores)
    count = f"{len(good)} of {len(scores)} requests gave finite, non-zero results of one size"
    findings = {"all_answered": Finding("pass" if len(good) == len(scores) else "fail", count)}
    right = sum(related > unrelated for related, unrelated in good)
    detail = f"the related text won {right} of {len(scores)} times (must be over {floor:.0%})"
    findings["accuracy"] = (
        Finding("pass", detail)
        if right > floor * len(scores) or right == len(scores)
        else Finding("fail", detail, "Check --pooling, and the kind.")
    )
    first = scores[0]
    if first and reversed_first:
        steady = all(
            math.isclose(a, b, rel_tol=0.05, abs_tol=1 - _SAME)
            for a, b in zip(first, reversed_first[::-1], strict=True)
        )
        findings["repeatable"] = Finding(
            "pass" if steady else "fail", f"scores {'hold' if steady else 'change'} when the order does"
        )
    return findings
