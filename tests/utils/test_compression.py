import gzip
import tracemalloc
from types import SimpleNamespace

import brotli
import pytest
import zstandard

from llmguard._utils import compression
from llmguard._utils.compression import create_decompressor

COMPRESSORS = {"gzip": gzip.compress, "br": lambda data: brotli.compress(data, quality=1), "zstd": zstandard.compress}


@pytest.mark.parametrize("encoding", COMPRESSORS)
@pytest.mark.parametrize("chunk_size", [7, 10**6])
def test_body_of_exactly_the_limit_is_decompressed_from_any_chunks(encoding, chunk_size):
    data = b"".join(b"line %d\n" % (number % 100) for number in range(50_000))
    compressed = COMPRESSORS[encoding](data)
    decompress = create_decompressor(encoding, len(data))
    chunks = [compressed[start : start + chunk_size] for start in range(0, len(compressed), chunk_size)]
    assert b"".join(map(decompress, chunks)) == data


@pytest.mark.parametrize("encoding", COMPRESSORS)
def test_decompression_stops_at_the_limit(encoding):
    compressed = COMPRESSORS[encoding](bytes(50_000_000))
    decompress = create_decompressor(encoding, 1000)
    tracemalloc.start()
    try:
        output = decompress(compressed)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert 1000 < len(output) < 100_000
    assert peak_bytes < 30_000_000


def test_unknown_encoding_has_no_decompressor():
    assert create_decompressor("compress", 1000) is None


@pytest.mark.parametrize("encoding", ["br", "zstd"])
def test_encoding_without_its_library_has_no_decompressor(monkeypatch, encoding):
    monkeypatch.setattr(compression, "_import_library", lambda encoding: None)
    assert create_decompressor(encoding, 1000) is None


def test_brotli_without_an_output_limit_stops_early(monkeypatch):
    library = SimpleNamespace(Decompressor=lambda: SimpleNamespace(process=brotli.Decompressor().process))
    monkeypatch.setattr(compression, "_import_library", lambda encoding: library)
    assert create_decompressor("br", 1000)(brotli.compress(b"text " * 100)) == b"text " * 100
    assert 1000 < len(create_decompressor("br", 1000)(COMPRESSORS["br"](bytes(50_000_000)))) < 30_000_000
