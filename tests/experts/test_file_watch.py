import os

import pytest

from strata_vllm.errors import StrataError
from strata_vllm.experts.file_watch import FileWatch


@pytest.mark.parametrize("contents", [b"wei", b"WEIGHTS"])
def test_a_rewritten_file_is_named(tmp_path, contents):
    path = tmp_path / "model.gguf"
    path.write_bytes(b"weights")
    os.utime(path, (0, 0))
    watch = FileWatch([path])
    watch.check()

    path.write_bytes(contents)

    with pytest.raises(StrataError, match=r"model\.gguf changed"):
        watch.check()
