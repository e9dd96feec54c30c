"""The short gate for embedding and rerank models: can it tell a related text from an unrelated one?"""

import math

from orchestrator.endpoint.client import Client
from orchestrator.endpoint.vectors import embed, rerank
from orchestrator.measure.gate.evidence import Finding, pass_if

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

    first_query, related, unrelated = TRIPLES[0]
    return [scores(query, texts) for query, *texts in TRIPLES], scores(first_query, [unrelated, related])


def usable(scores: list[list[float] | None]) -> list[list[float]]:
    return [pair for pair in scores if pair and all(map(math.isfinite, pair))]


def judge(scores: list[list[float] | None], reversed_first: list[float] | None, floor: float) -> dict[str, Finding]:
    good = usable(scores)
    count = f"{len(good)} of {len(scores)} requests gave finite, non-zero results of one size"
    findings = {"all_answered": pass_if(len(good) == len(scores), count)}
    right = sum(related > unrelated for related, unrelated in good)
    enough = right > floor * len(scores) or right == len(scores)
    detail = f"the related text won {right} of {len(scores)} times (must be over {floor:.0%})"
    findings["accuracy"] = pass_if(enough, detail, "Check --pooling, and the kind.")
    if scores[0] and reversed_first:
        twice = zip(scores[0], reversed(reversed_first), strict=True)
        steady = all(math.isclose(first, again, rel_tol=0.05, abs_tol=1 - _SAME) for first, again in twice)
        findings["repeatable"] = pass_if(steady, f"scores {'hold' if steady else 'change'} when the order does")
    return findings
