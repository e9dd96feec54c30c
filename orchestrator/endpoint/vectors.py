"""Embedding and rerank requests. Each gives None unless the server returned one result per input."""

from orchestrator.endpoint.client import Client


def embed(client: Client, texts: list[str]) -> list[list[float]] | None:
    found = client.ask_json("/v1/embeddings", {"model": client.endpoint.model, "input": texts}, client.timeout_s)
    try:
        rows = sorted(found["data"], key=lambda row: row["index"])
        vectors = [[float(number) for number in row["embedding"]] for row in rows]
    except (KeyError, TypeError, ValueError):
        return None
    return vectors if len(vectors) == len(texts) and all(vectors) else None


def rerank(client: Client, query: str, documents: list[str]) -> list[float] | None:
    body = {"model": client.endpoint.model, "query": query, "documents": documents}
    found = client.ask_json("/v1/rerank", body, client.timeout_s)
    try:
        scores = {row["index"]: float(row["relevance_score"]) for row in found["results"]}
        return [scores[index] for index in range(len(documents))]
    except (KeyError, TypeError, ValueError):
        return None
