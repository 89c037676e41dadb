import struct

import numpy as np
import pytest

from strata_vllm.errors import StrataError
from strata_vllm.experts.profile import Profile, read_profile

GEOMETRY = (2, 4)


def engine_profile(pairs, version=1, geometry=GEOMETRY):
    header = b"STRP" + struct.pack("<5I", version, *geometry, 99, len(pairs))
    return header + b"".join(struct.pack("<2H", *pair) for pair in pairs)


def test_a_saved_profile_ranks_the_next_start(tmp_path):
    path = tmp_path / "profiles" / "model.bin"
    Profile(path, GEOMETRY).save(np.array([[0, 5, 0, 0], [1, 0, 0, 9]]))

    profile = Profile(path, GEOMETRY)

    assert profile.num_known == 3
    assert profile.ranking[:3].tolist() == [7, 1, 4]
    assert sorted(profile.ranking) == list(range(8))
    assert list(path.parent.iterdir()) == [path]


def test_the_strata_engines_file_is_read_and_its_table_ignored(tmp_path):
    (tmp_path / "given.bin").write_bytes(engine_profile([(1, 2), (0, 3), (1, 2)]) + b"\xff" * 100)

    assert Profile(tmp_path / "saved.bin", GEOMETRY, tmp_path / "given.bin").ranking[:2].tolist() == [6, 3]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"GGUF" + bytes(40), "not an expert profile"),
        (engine_profile([], version=2), "version 2"),
        (engine_profile([], geometry=(48, 512)), "for 48 layers of 512 experts, but this model has 2 layers of 4"),
        (engine_profile([(0, 1)])[:-1], "damaged"),
        (engine_profile([(0, 4)]), "damaged"),
    ],
)
def test_refusals(tmp_path, data, message):
    (tmp_path / "given.bin").write_bytes(data)
    with pytest.raises(StrataError, match=message):
        read_profile(tmp_path / "given.bin", GEOMETRY)


def test_a_damaged_saved_profile_is_set_aside(tmp_path):
    path = tmp_path / "model.bin"
    Profile(path, GEOMETRY).save(np.array([[0, 5, 0, 0], [0, 0, 0, 0]]))
    damaged = bytearray(path.read_bytes())
    damaged[26] ^= 2  # still a valid expert
    path.write_bytes(damaged)

    assert Profile(path, GEOMETRY).num_known == 0
    assert not path.exists()
    assert path.with_suffix(".damaged").read_bytes() == damaged


def test_profiles_are_private_even_those_left_readable(tmp_path):
    (folder := tmp_path / "profiles").mkdir()
    (folder / "other.bin").write_bytes(engine_profile([(1, 2)]))
    for path in (folder, folder / "other.bin"):
        path.chmod(0o755)

    for saved in (folder / "model.bin", tmp_path / "new" / "model.bin"):
        Profile(saved, GEOMETRY).save(np.ones(GEOMETRY))

    assert [path.stat().st_mode & 0o077 for path in tmp_path.rglob("*")] == [0] * 5
    assert read_profile(folder / "other.bin", GEOMETRY).tolist() == [6]
