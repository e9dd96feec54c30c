"""Text as people save it: its encodings, its command lines and its INI files."""

import codecs
from pathlib import Path

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from orchestrator.errors import BadInput
from orchestrator.files import decode_text, parse_ini, read_text_file
from orchestrator.registry.source import split_command_line

FUZZ = settings(max_examples=500, deadline=None, derandomize=True)
SAVED_AS = [
    (b"", "utf-8"),
    (codecs.BOM_UTF8, "utf-8"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
    (b"", "cp1252"),
]
LINES = [
    "# Modèles à tester",
    "# café",
    "[models.a]",
    'file = "größe.gguf"',
    "ctx_size = 4096  # ±",
    "| --- | ---: |",
    "| 5 € | 95% |",
    '{"a": "naïve", "b": [1]}',
    "It\u2019s \u201cgood\u201d \u2014 mostly.",
    "",
]
any_characters = st.characters(codec="utf-8", exclude_characters="\0\ufeff")
odd_characters = st.sampled_from("#|-=*_`{}[]\"'!?%$ \n\r\taZ09éÃ©€×…✓模型\u200d\x1b🙂")


def decoded(data):
    return decode_text(data, Path("file"), "file")


@FUZZ
@given(st.text(any_characters) | st.text(odd_characters, max_size=200))
@example("##")
@example("é")
@example("# coding: cp1252\né")
def test_utf_8_is_always_read_as_utf_8(text):
    file = decoded(text.encode())
    assert (file.text, file.encoding, file.bom) == (text, "utf_8", b"")


@FUZZ
@given(st.lists(st.sampled_from(LINES), min_size=1).map("\r\n".join), st.sampled_from(SAVED_AS))
def test_text_is_read_from_each_encoding(text, saved_as):
    bom, encoding = saved_as
    assert decoded(bom + text.encode(encoding)).text == text


@pytest.mark.parametrize(("bom", "encoding"), SAVED_AS)
def test_a_file_is_written_back_with_its_own_encoding_and_bom(tmp_path, bom, encoding):
    path = tmp_path / "file"
    path.write_bytes(bom + "# café\r\na = 1\r\n".encode(encoding))
    file = read_text_file(path, "file", 100)
    file.save(f"{file.text}b = 'é'{file.newline}")
    assert path.read_bytes() == bom + "# café\r\na = 1\r\nb = 'é'\r\n".encode(encoding)


@pytest.mark.parametrize("data", [b"\x81\x8d\x8f", "a = 1".encode("utf-16-le"), "é = 1".encode("utf-16")[:-1]])
def test_bytes_that_are_in_none_of_the_encodings_are_refused(data):
    with pytest.raises(BadInput, match="is not text"):
        decoded(data)


@pytest.mark.parametrize(
    ("text", "keep_backslashes", "words"),
    [
        (r"""-a 'b "c"' d\ e # f""", False, ["-a", 'b "c"', "d e", "#", "f"]),
        (r"""-m C:\O'Neil\a.gguf -x "{\"a\": 1}" """, False, ["-m", r"C:\O'Neil\a.gguf", "-x", '{"a": 1}']),
        (r"--lora 'my models\a.gguf' -ot blk\.\d=CPU", True, ["--lora", r"my models\a.gguf", "-ot", r"blk\.\d=CPU"]),
        ("-c\xa0512", False, ["-c", "512"]),
    ],
)
def test_a_command_line_is_split(text, keep_backslashes, words):
    assert split_command_line(text, keep_backslashes=keep_backslashes) == words


def test_an_ini_file_is_read_as_llama_cpp_reads_it():
    ini = parse_ini("a = 1;why\n[m]\ngone = 1\n[ m ]\nb = x=y#why\n  c =\nnonsense\n")
    assert ini.sections == {"default": [("a", "1")], "m": [("b", "x=y"), ("c", "")]}
    assert ini.bad_lines == [7]
