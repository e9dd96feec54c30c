import struct
import tracemalloc
from contextlib import suppress

import gguf
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.errors import BadInput
from orchestrator.weights.gguf_header import SkippedArray, read_header
from tests.support.models import dense_model

WORDS = st.text(min_size=1, max_size=12)
NUMBERS = st.integers(0, 2**31 - 1)
VALUES = st.one_of(WORDS, NUMBERS, st.booleans(), st.lists(NUMBERS, min_size=1), st.lists(WORDS, min_size=1))


def read(data, size=None, chunk=7):
    return read_header((data[at : at + chunk] for at in range(0, len(data), chunk)), size or len(data), "m.gguf")


@pytest.fixture(scope="module")
def sample(tmp_path_factory):
    return dense_model(tmp_path_factory.mktemp("gguf"), layers=1, width=128, vocabulary=2000)[0].read_bytes()


@given(st.dictionaries(WORDS.map("key.{}".format), VALUES), st.lists(st.tuples(st.integers(1, 9), st.integers(1, 70))))
def test_it_reads_what_ggufs_writer_wrote(tmp_path_factory, metadata, shapes):
    path = tmp_path_factory.getbasetemp() / "property.gguf"
    writer = gguf.GGUFWriter(path, "test")
    for key, value in metadata.items():
        {str: writer.add_string, int: writer.add_uint64, bool: writer.add_bool, list: writer.add_array}[type(value)](
            key, value
        )
    for index, shape in enumerate(shapes):
        writer.add_tensor(f"t{index}", np.zeros(shape, np.float16))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    header = read(path.read_bytes())
    assert header.metadata == {"general.architecture": "test", **metadata}
    assert [(t.shape[::-1], t.size_bytes) for t in header.tensors] == [
        (s, -(-s[0] * s[1] * 2 // 32) * 32) for s in shapes
    ]


def test_a_vocabulary_is_skipped_and_the_tensors_are_never_read(sample):
    chunks = iter([sample[at : at + 4096] for at in range(0, len(sample), 4096)])
    header = read_header(chunks, len(sample), "m.gguf")
    assert header.metadata["tokenizer.ggml.tokens"] == SkippedArray(2000)
    assert sum(map(len, chunks)) >= header.tensor_bytes - 4096


def test_a_forks_tensor_type_is_sized_all_the_same(sample):
    at = sample.index(b"token_embd.weight") + len(b"token_embd.weight") + 4 + 16
    header = read(sample[:at] + struct.pack("<I", 200) + sample[at + 4 :], chunk=4096)
    assert header.tensors[0].type_id == 200
    assert header.tensor_bytes == read(sample, chunk=4096).tensor_bytes


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"<!DOCTYPE html>" + data, "not a GGUF"),
        (lambda data: b"", "cut short inside"),
        (lambda data: data[:300], "cut short inside"),
        (lambda data: data[:-20_000], "cut short: it ends"),
        (lambda data: data[:4] + struct.pack(">I", 3) + data[8:], "version"),
        (lambda data: data[:8] + struct.pack("<Q", 2**60) + data[16:], "claims"),
        (lambda data: data[:24] + struct.pack("<Q", 2**40) + data[32:], "over the limit"),
    ],
)
def test_a_bad_file_is_refused_in_bounded_memory(sample, damage, message):
    data = damage(sample)
    tracemalloc.start()
    with pytest.raises(BadInput, match=message):
        read(data, chunk=4096)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**21


@given(st.integers(0, 700), st.binary(min_size=1, max_size=8))
def test_any_damage_gives_a_header_or_a_refusal(sample, at, noise):
    with suppress(BadInput):
        assert read(sample[:at] + noise + sample[at + len(noise) :], chunk=2**16).raw.startswith(b"GGUF")
