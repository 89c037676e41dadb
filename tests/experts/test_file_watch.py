import mmap
import os
import subprocess

import pytest

from strata_vllm.errors import StrataError
from strata_vllm.formats.file_watch import FileWatch
from strata_vllm.formats.held_files import hold


@pytest.fixture
def path(tmp_path):
    (tmp_path / "model.gguf").write_bytes(b"weights")
    (tmp_path / "other.gguf").write_bytes(b"another model")
    os.utime(tmp_path / "model.gguf", (0, 0))
    return tmp_path / "model.gguf"


def shell(command):
    return lambda path: subprocess.run(command, shell=True, check=True, cwd=path.parent)


def write_through_a_mapping(path):
    with path.open("r+b") as file, mmap.mmap(file.fileno(), 0) as data:
        data[:1] = b"W"
        data.flush()


HARMLESS = [
    "touch model.gguf",
    "touch -d yesterday model.gguf",
    "touch model.gguf; chmod 444 model.gguf; touch model.gguf",
    "cp model.gguf copy.gguf; ln model.gguf link.gguf",
    ": >> model.gguf",
    "mv model.gguf renamed.gguf",
    "mv other.gguf model.gguf",
    "rm model.gguf",
]
WRITES = {
    "cut": shell("truncate -s 3 model.gguf"),
    "same size": shell("printf WEIGHTS > model.gguf"),
    "copied over": shell("cp other.gguf model.gguf"),
    "time put back": shell("printf W | dd of=model.gguf conv=notrunc status=none; touch -d @0 model.gguf"),
    "under a new name": shell("mv model.gguf renamed.gguf; printf WEIGHTS > renamed.gguf"),
    "mapped": write_through_a_mapping,
    "mapped, then touched": lambda path: (write_through_a_mapping(path), shell("touch model.gguf")(path)),
}


@pytest.mark.parametrize("command", HARMLESS)
def test_what_changes_no_byte_stops_nothing_and_hides_no_later_write(path, command):
    file = hold(path)
    watch = FileWatch([hold(path.with_name("other.gguf")), file])
    with path.open("r+b", buffering=0) as writer:
        shell(command)(path)
        watch.check()
        watch.check()
        assert file.read_bytes() == b"weights"

        writer.write(b"W")
        with pytest.raises(StrataError, match=r"model\.gguf changed"):
            watch.check()


@pytest.mark.parametrize("write", WRITES)
def test_changed_bytes_are_named_at_every_check(path, write):
    watch = FileWatch([hold(path)])
    WRITES[write](path)
    for _ in range(2):
        with pytest.raises(StrataError, match=r"model\.gguf changed"):
            watch.check()


def test_a_write_between_the_header_and_the_watch_is_noticed(path):
    file = hold(path)
    path.write_bytes(b"WEIGHTS")
    with pytest.raises(StrataError, match=r"model\.gguf changed"):
        FileWatch([file])
