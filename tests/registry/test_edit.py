import pytest

from orchestrator.errors import BadInput
from orchestrator.registry.edit import add_tables, set_values, with_twin
from tests.support.project import load_registry

TEXT = '# café\r\n[models.qwen3.5]\r\nfile = "x"\r\nctx_size = 4096  # small\r\nport = 8080\r\n'


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_an_edit_keeps_comments_encoding_and_line_ends(tmp_path, encoding):
    path = tmp_path / "models.toml"
    path.write_bytes(TEXT.encode(encoding))
    set_values(load_registry(path), "qwen3.5-nothink", {"ctx_size": 8192})
    assert path.read_bytes() == TEXT.replace("4096", "8192").encode(encoding)


def test_add_appends_a_pair_with_the_files_own_line_ends(tmp_path):
    path = tmp_path / "models.toml"
    path.write_bytes(TEXT.encode())
    registry = add_tables(load_registry(path), with_twin("new.1", {"repo": "o/r", "port": 9000}))
    assert path.read_bytes().startswith(TEXT.encode())
    assert b"\n" not in path.read_bytes().replace(b"\r\n", b"")
    assert registry.entry("new.1-nothink").port == registry.entry("new.1").port == 9000


@pytest.mark.parametrize(("name", "values"), [("qwen3.5", {"file": "y"}), ("other", {"file": "y", "engine": "none"})])
def test_an_edit_that_would_not_load_changes_nothing(tmp_path, name, values):
    path = tmp_path / "models.toml"
    path.write_bytes(TEXT.encode())
    with pytest.raises(BadInput):
        add_tables(load_registry(path), {name: values})
    assert path.read_bytes() == TEXT.encode()


def test_a_list_that_is_replaced_keeps_the_comments_inside_it(tmp_path):
    path = tmp_path / "models.toml"
    path.write_text('[models.m]\nfile = "x"\nextra_args = [\n  "-ub", "#8",  # tuned\n  # alone\n  "-v",\n]  # after\n')
    assert set_values(load_registry(path), "m", {"extra_args": ["-v"]}).entry("m").extra_args == ("-v",)
    assert all(text in path.read_text() for text in ('# "-ub", "#8": tuned', "# alone", "# after"))
