import os
import sys
from contextlib import closing

import pytest
from hypothesis import given
from hypothesis import strategies as st

from llmguard._utils import shared_buffer
from llmguard._utils.shared_buffer import SharedBuffer, iter_records

operations = st.tuples(st.sampled_from(["put", "set_tag", "remove"]), st.integers(0, 4), st.binary(max_size=20))


@given(st.lists(operations, max_size=30))
def test_reader_sees_exactly_the_records_that_were_not_removed(steps):
    expected = {}
    with closing(SharedBuffer()) as buffer:
        for operation, key, payload in steps:
            if operation == "put":
                buffer.put(key, 1, payload)
                expected[key] = (1, payload)
            elif operation == "remove":
                buffer.remove([key])
                expected.pop(key, None)
            elif key in expected:
                buffer.set_tag([key], 2)
                expected[key] = (2, expected[key][1])
            assert sorted(iter_records(buffer.descriptor)) == sorted(expected.values())


def test_long_lived_record_does_not_prevent_reuse_of_space(monkeypatch):
    monkeypatch.setattr(shared_buffer, "SEGMENT_BYTES", 2**20)
    with closing(SharedBuffer()) as buffer:
        buffer.put("open stream", 1, b"first")
        for key in range(10):
            buffer.put(key, 1, b"x" * 600_000)
            buffer.put("does not fit", 1, b"y" * 600_000)
            assert [len(payload) for _, payload in iter_records(buffer.descriptor)] == [5, 600_000]
            buffer.remove([key])


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has memfd_create")
def test_buffer_is_not_on_disk_if_python_lacks_memfd_create(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    with closing(SharedBuffer()) as buffer:
        buffer.put("key", 1, b"text")
        assert list(iter_records(buffer.descriptor)) == [(1, b"text")]
        assert os.readlink(f"/proc/self/fd/{buffer.descriptor}").startswith("/memfd:")
        assert not os.get_inheritable(buffer.descriptor)
