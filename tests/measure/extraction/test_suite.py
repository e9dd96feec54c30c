from tests.support.filings import annual_report
from tests.support.scripted import prompt_of, right_answer


def test_filings_that_do_not_fit_fall_back_and_are_counted_apart(project, scripted):
    for ticker, paragraphs in (("SHORT", 3), ("LONG", 400)):
        (project.path / f"{ticker}.htm").write_bytes(annual_report(ticker, paragraphs))
    project.run("filings", "import", "SHORT.htm", "LONG.htm")
    server = scripted(answer=lambda body: {"content": "1200000000" if "total revenue" in prompt_of(body) else "9,037"})
    found = project.json("eval", *server.flags, "--corpus", "imported")
    counts = ("corpus", "items", "correct", "full", "section", "section_correct", "scale_errors")
    assert [found[key] for key in counts] == ["imported", 6, 2, 3, 3, 1, 2]
    assert len(found["failures"]) == 4
    assert found["interval"][0] < 1 / 3 < found["interval"][1]
    assert max(len(prompt_of(body)) // 4 + body["max_tokens"] for body in server.bodies) <= server.ctx


def test_a_resumed_suite_asks_only_what_is_left(project, scripted):
    server = scripted(answer=lambda body: right_answer(body) | ({"fault": "hang"} if len(server.bodies) == 6 else {}))
    flags = [*server.flags, "--timeout", "1"]
    assert "--resume" in project.error("eval", *flags, code=3)["hint"]
    found = project.json("eval", *flags, "--resume")
    assert found["items"] == 21
    assert found["correct"] == 21
    assert len(server.bodies) == 22
