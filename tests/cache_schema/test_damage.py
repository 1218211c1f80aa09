import shutil

import pytest

from sbg import Cache, CacheError
from sbg.cache_schema.inspection import verify_cache
from sbg.train_bgan import load_generators, train_bgan
from support.toy_outputs import write_toy_cache


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    # In JSON, a digit of a checksum: the change that leaves the file readable.
    place = data.rfind(b'": "') + 6 if b'"checksum' in data and path.suffix == ".json" else len(data) // 2
    data[place] ^= 1
    path.write_bytes(data)


DAMAGE = {
    "missing": lambda path: path.unlink(),
    "cut": lambda path: path.write_bytes(path.read_bytes()[:-5]),
    "altered": flip_a_bit,
}


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    location = write_toy_cache(tmp_path_factory.mktemp("whole") / "c", [("train", 12), ("test", 4)])
    train_bgan(location, "paper", iterations=1)
    return location


@pytest.fixture
def cache(whole, tmp_path):
    return shutil.copytree(whole, tmp_path / "c")


def test_a_whole_cache_is_verified_and_described(whole, sbg):
    assert "is whole" in sbg("cache", "verify", "--cache", whole)
    described = sbg("cache", "info", "--cache", whole)
    assert "train: 12 images, 36 relations, 144 pairs (all candidate pairs)" in described
    assert "sbg-paper-seed0" in described


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_to_any_file_of_a_split_is_found(cache, damage):
    files = [path for path in (cache / "train").rglob("*") if path.is_file()]
    assert len(files) > 30
    for path in files:
        original = path.read_bytes()
        DAMAGE[damage](path)
        assert len(verify_cache(Cache(cache))) == 1, path
        path.write_bytes(original)


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize(
    ("split", "command"), [("train", "train-bgan"), ("test", "eval"), ("test", "cache verify")]
)
def test_no_stage_reads_a_damaged_chunk(cache, refused, monkeypatch, damage, split, command):
    monkeypatch.chdir(cache.parent)
    (chunk,) = (cache / split).glob("part-*/logits/c.*")
    DAMAGE[damage](chunk)
    assert str(chunk) in refused(*command.split(), "--cache", cache)
    assert not list(cache.parent.glob("results/*"))


@pytest.mark.parametrize("damage", ["cut", "altered"])
def test_a_damaged_generator_is_refused(cache, damage):
    DAMAGE[damage](cache / "generators" / "sbg-paper-seed0.safetensors")
    assert len(verify_cache(Cache(cache))) == 1
    with pytest.raises(CacheError, match="train-bgan"):
        load_generators(cache)


def test_an_edited_header_is_refused(cache):
    root = cache / "zarr.json"
    root.write_text(root.read_text().replace("sitting on", "sitting in"))
    with pytest.raises(CacheError, match="altered"):
        Cache(cache)


def test_a_mistyped_cache_makes_no_folder(tmp_path, refused):
    assert "no cache there" in refused("cache", "info", "--cache", tmp_path / "typo")
    assert not (tmp_path / "typo").exists()
