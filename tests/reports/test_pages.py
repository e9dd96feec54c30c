"""Reports as a stranger sees them."""

import json
import os
import re
import shutil
import subprocess
from html import unescape
from pathlib import Path

import pytest
from lxml import html

from orchestrator.reports.document import Bullets, Code, Document, Facts, Heading, Table, publishable
from orchestrator.reports.page import as_page
from tests.support import fake_engine

pytestmark = pytest.mark.usefixtures("short_fidelity")

HOSTILE = "<img src=x onerror=alert(1)> | *"
# Chromium's window cannot be as narrow as a phone, and a frame can.
FRAME = """<body><script>
const frame = document.createElement("iframe");
frame.width = WIDTH;
frame.srcdoc = PAGE;
frame.onload = () => {
  const page = frame.contentDocument, all = (selector) => [...page.querySelectorAll(selector)];
  const boxes = (selector) => all(selector).map((one) => one.getBoundingClientRect());
  const isInside = (text) => {
    const [inner, outer] = [text, text.closest("svg")].map((one) => one.getBoundingClientRect());
    return inner.left >= outer.left && inner.right <= outer.right;
  };
  document.body.textContent = JSON.stringify({
    overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
    charts: boxes("svg").length, points: boxes("circle").length, columns: new Set(boxes("svg").map((b) => b.left)).size,
    smallest_text: Math.min(...boxes("svg text").map((box) => box.height)), is_whole: all("svg text").every(isInside),
    foreign: all("img, script, link, iframe").length, text: page.body.innerText,
  });
};
document.body.append(frame);
</script>"""


def rendered(page, width, folder):
    browser = shutil.which("chromium") or shutil.which("google-chrome")
    assert browser, "scripts/check --slow installs chromium"
    text = FRAME.replace("WIDTH", str(width)).replace("PAGE", json.dumps(page.read_text()).replace("<", r"\u003c"))
    (folder / "frame.html").write_text(text)
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-sync"
    argv = [browser, *flags.split(), "--disable-component-update", "--host-resolver-rules=MAP * ~NOTFOUND"]
    argv += ["--no-sandbox"] * (os.geteuid() == 0)
    argv += [f"--user-data-dir={folder}/browser", "--dump-dom", (folder / "frame.html").as_uri()]
    dom = subprocess.run(argv, capture_output=True, text=True, timeout=180).stdout
    return json.loads(unescape(re.search(r"<body>(\{.*\})", dom)[1]))


@pytest.mark.slow
def test_a_trials_and_a_benchmarks_pages_render_on_a_phone_and_on_a_desk(project):
    fake_engine.install(project, "instant", flash_attn="on")
    fake_engine.behave(project, {"-ub 64": {"decode": [9]}})
    varied = ["--vary", "ubatch_size=64,128", "--vary", f"env.NOTE={HOSTILE}"]
    trial = Path(project.json("trial", "fake", *varied, "--output-tokens", "8")["report"])
    bench = Path(project.json("bench", "fake", "--lengths", "512,1K", "--output-tokens", "8")["run_dir"])
    for page, points in ((trial, 3 * (2 + 2 + 1 + 1)), (bench / "fake/bench.html", 4 * 2 * 2)):
        phone, desk = (rendered(page, width, project.path) for width in (360, 1200))
        assert [phone["columns"], desk["columns"]] == [1, 2]
        for seen in (phone, desk):
            assert seen["overflow"] == 0
            assert seen["charts"] == 4
            assert seen["points"] == points
            assert seen["smallest_text"] >= 11
            assert seen["is_whole"]
            assert seen["foreign"] == 0
        for text in (desk["text"], page.with_suffix(".md").read_text()):
            assert all(words in text for words in ("Date", " core", "abc1234", "flash attention on", "Prefill"))
            assert project.path.name not in text
    assert HOSTILE in rendered(trial, 1200, project.path)["text"]


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("-m /home/ann/models/m.gguf --lora=/srv/x/a.gguf", "-m m.gguf --lora=a.gguf"),
        ("cannot open '/Users/ann lee/My Models/m.gguf'", "cannot open 'm.gguf'"),
        (r"read C:\Users\ann\m.gguf and ~/secret/t.jinja", "read m.gguf and t.jinja"),
        ("git https://ann:pw@example.com/o/r 82d6", "git https://example.com/o/r 82d6"),
        ("https://example.com/b1.zip?sig=abc --hf-token hf_1", "https://example.com/b1.zip --hf-token REMOVED"),
        ("-hft hf_1 '--hf-token=hf_2' /home/ann/media/", "-hft REMOVED '--hf-token=REMOVED' media/"),
        ("--rpc 10.0.0.7:50052 --host 127.0.0.1", "--rpc [address]:50052 --host 127.0.0.1"),
        ("on [2001:db8::7]:80, fe80::1%eth0. Not ::1", "on [[address]]:80, [address]. Not ::1"),
        ("at 12:30:45 std::bad_alloc 2001:db8::7: lost", "at 12:30:45 std::bad_alloc [address]: lost"),
        ("/a/b.gguf gave 5 tok/s, 3/4 of Qwen/Qwen3, 81 / 9", "b.gguf gave 5 tok/s, 3/4 of Qwen/Qwen3, 81 / 9"),
    ],
)
def test_what_is_private_is_left_out(text, shown):
    assert publishable(text) == shown


def test_the_home_folder_is_left_out(monkeypatch):
    monkeypatch.setenv("HOME", "/ann")
    assert publishable("in /ann") == "in ~"


@pytest.mark.parametrize(
    "text",
    [
        HOSTILE,
        "<script>alert(1)</script>",
        "![a](x.png) [b](y) <z@example.com>",
        "**a** _b_ `c` ~~d~~ &amp; q8_0",
        r"a\|b",
        "# a #",
        "- a",
        "+ a",
        "1. a",
        "2) a",
        "---",
        "> a",
        "```",
    ],
)
def test_a_name_stays_text_in_every_block_of_a_page(text):
    blocks = [text, Heading(text), Bullets([text]), Facts({text: text}), Table((text,), [[text]]), Code(text)]
    page = html.document_fromstring(as_page(Document(text, blocks)))
    shown = [(element.tag, element.text_content().strip()) for element in page.body.iterdescendants()]
    assert [(tag, words) for tag, words in shown if tag not in ("div", "ul", "table", "thead", "tbody", "tr")] == [
        ("h1", text),
        ("p", text),
        ("h2", text),
        ("li", text),
        ("li", f"{text}: {text}"),
        ("strong", f"{text}:"),
        ("th", text),
        ("td", text),
        ("pre", text),
        ("code", text),
    ]
