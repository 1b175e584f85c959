"""A project's own entries, the refusal of bad ones, and the cache of the built-in ones."""

import os
import re
from pathlib import Path

import pytest

from advice.helpers import cause_of
from firstfault_engine.catalogue.cache import list_cached, read_cached
from firstfault_engine.catalogue.conditions import holds
from firstfault_engine.catalogue.entries import Catalogue, Listing
from firstfault_engine.catalogue.files import read_entries
from firstfault_engine.catalogue.patterns import pattern_problem
from firstfault_engine.errors import InputError
from firstfault_engine.model.entry import Entry
from firstfault_rules.failures import load_catalogue

MANUAL = Path(__file__).parents[2] / "docs" / "catalogue-format.md"
EXAMPLE = re.search(r"```toml\n(id = .*?)```", MANUAL.read_text(encoding="utf-8"), re.DOTALL)[1]


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "failures").mkdir()
    (tmp_path / "failures" / "own.toml").write_text(EXAMPLE, encoding="utf-8")
    return tmp_path / "failures"


def test_the_manuals_example_diagnoses_its_sample(folder):
    catalogue = load_catalogue([folder])
    cause = cause_of(catalogue.get("shard-lease-expired").sample, catalogue)
    assert (cause.id, cause.verify) == ("shard-lease-expired", "leasectl status web-00412")
    assert cause.fix == ["Renew the lease on web-00412, then resume."]
    assert load_catalogue().get("shard-lease-expired") is None


def test_entries_share_a_fix_and_keep_their_own_conditions(folder):
    (folder / "_shared.toml").write_text('[fix.call]\ntext = "Call the data team."\nwhen = ["shard"]\n')
    uses = '[[fix]]\nshared = "call"\n[[fix]]\nshared = "call"\nwhen = []\n'
    (folder / "own.toml").write_text(EXAMPLE + uses, encoding="utf-8")
    (entry,) = read_entries([folder])
    assert [(fix.text, fix.when) for fix in entry.fix[2:]] == [
        ("Call the data team.", ["shard"]),
        ("Call the data team.", []),
    ]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_entry_saved_on_windows_reads_the_same(folder, encoding):
    expected = read_entries([folder])
    (folder / "own.toml").write_text(EXAMPLE, encoding=encoding, newline="\r\n")
    assert read_entries([folder]) == expected


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        ('category = "storage"', 'category = "disks"', "category: "),
        ("title =", "titel =", "title: Field required"),
        ("The lease on a data shard expired", "", "title: must not be empty"),
        ("related =", "see_also =", "see_also: "),
        ('text = "Ask for', 'shared = "ask" # ', "fix.1.shared: _shared.toml has no ask"),
        ('id = "shard-lease-expired"', 'id = "disk-full"', "id: disk-full is already the id of a built-in entry"),
        ("(?P<shard>", "((?P<shard>", "match.0.pattern: not a regular expression"),
        (r"(?P<shard>\S+)", r"(\S+)+", "match.0.pattern: could take more than linear time"),
        ('"uses.slurm"', '"stack == slurm"', "fix.1.when: 'stack == slurm' is not"),
        ('text = "LeaseExpired"', "", "match.0: needs exactly one of text and signal"),
        ('text = "LeaseExpired"', 'text = "e"', "match.0.text: "),
        ("{{shard}}", "{{ shard }}", "fix.0.text: "),
        ("[[match]]", "[[match]", "not valid TOML"),
    ],
)
def test_a_bad_entry_is_refused_with_its_file_and_field(folder, old, new, named):
    (folder / "own.toml").write_text(EXAMPLE.replace(old, new), encoding="utf-8")
    with pytest.raises(InputError) as raised:
        load_catalogue([folder])
    assert str(raised.value).startswith(f"{folder / 'own.toml'}: {named}")
    assert "\n" not in str(raised.value)


def test_two_files_with_one_id_are_both_named(folder):
    (folder / "twin.toml").write_text(EXAMPLE, encoding="utf-8")
    with pytest.raises(InputError, match=r"twin\.toml: id: .* already the id of .*own\.toml"):
        load_catalogue([folder])


def test_a_file_that_is_listed_twice_is_read_once(folder):
    assert len(read_entries([folder, folder / "own.toml"])) == 1


def test_a_missing_folder_is_named(tmp_path):
    with pytest.raises(InputError, match="absent: No such file"):
        load_catalogue([tmp_path / "absent"])


@pytest.mark.parametrize(
    "pattern", ["(a+)+b", "(a|aa)*c", "(?i)(ab|AB)*c", r"(\w+\s?)*$", "a.*b.*c", r"(\w+) \1", r"\d+\d+\d+x"]
)
def test_patterns_that_backtrack_are_refused(pattern):
    assert "more than linear time" in pattern_problem(pattern)


@pytest.mark.parametrize("pattern", [r"(\w+\.)*x", r"size (\d+) .* size (\d+)", r"\[([^\]]*)\] and \[([^\]]*)\]"])
def test_everyday_patterns_are_accepted(pattern):
    assert pattern_problem(pattern) is None


@pytest.mark.parametrize(
    ("condition", "expected"),
    [
        ("dtype", True),
        ("setting.lora", False),
        ("!setting.lora", True),
        ("dtype=bf16|fp16", True),
        ("dtype!=bf16|fp16", False),
        ("dtype~bf|fp", True),
        ("dtype~32", False),
        ("gpu~T", False),
        ("gpu=T4", False),
        ("gpu!=T4", True),
        ("version.torch>=2.6", True),
        ("version.torch<=2.10", True),
        ("version.nccl<9", False),
        ("setting.lr>1e-4", True),
    ],
)
def test_conditions(condition, expected):
    facts = {"dtype": "fp16", "setting.lora": "false", "setting.lr": "0.001", "version.torch": "2.10.0+cu128"}
    assert holds([condition], facts) == expected


@pytest.fixture(params=["whole", "listed"])
def read_entries_cached(request):
    if request.param == "whole":
        return lambda folder, cache_folder: read_cached(folder, cache_folder, Entry, read_entries)
    return lambda folder, cache_folder: [each.entry for each in list_cached(folder, cache_folder, read_entries)]


def test_the_cache_gives_what_the_files_give_and_is_not_rewritten(read_entries_cached, folder, tmp_path):
    read_entries_cached(folder, tmp_path / "cache")
    (cache,) = (tmp_path / "cache").iterdir()
    written = cache.stat().st_ino
    assert read_entries_cached(folder, tmp_path / "cache") == read_entries([folder])
    assert cache.stat().st_ino == written


def test_an_edit_that_keeps_size_and_time_still_invalidates_the_cache(read_entries_cached, folder, tmp_path):
    read_entries_cached(folder, tmp_path / "cache")
    before = (folder / "own.toml").stat()
    (folder / "own.toml").write_text(EXAMPLE.replace("shard-lease", "block-lease"), encoding="utf-8")
    os.utime(folder / "own.toml", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert [entry.id for entry in read_entries_cached(folder, tmp_path / "cache")] == ["block-lease-expired"]


@pytest.mark.parametrize("damage", [lambda text: text[:50], lambda _: "[]", lambda text: text.replace("title", "t")])
def test_a_damaged_cache_is_passed_over(read_entries_cached, folder, tmp_path, damage):
    read_entries_cached(folder, tmp_path / "cache")
    (cache,) = (tmp_path / "cache").iterdir()
    cache.write_text(damage(cache.read_text()))
    assert read_entries_cached(folder, tmp_path / "cache") == read_entries([folder])


def test_a_diagnosis_loads_only_the_entries_whose_words_it_meets():
    built_in, loaded = load_catalogue(), []
    listings = [
        Listing(each.id, each.literals, each.signals, lambda each=each: loaded.append(each.id) or each.entry)
        for each in built_in.listings
    ]
    cause = cause_of(built_in.get("disk-full").sample, Catalogue(listings, built_in.frameworks))
    assert cause.id == "disk-full"
    assert len(loaded) < len(listings) / 10


def test_loading_works_where_no_cache_can_be_written(read_entries_cached, folder, tmp_path):
    (tmp_path / "file").touch()
    assert read_entries_cached(folder, tmp_path / "file" / "cache") == read_entries([folder])


@pytest.mark.parametrize(
    ("words", "first"),
    [
        ("cuda out of memory", "cuda-out-of-memory"),
        ("oom", "cuda-out-of-memory"),
        ("my loss is NaN", "nan-loss"),
        ("DDP hangs at the end of an epoch", "rank-has-more-work"),
        ("the loss explodes", "loss-diverged"),
        ("gated repo", "hub-access-denied"),
        (["time", "limit"], "job-time-limit"),
        ("OSError: [Errno 28] No space left on device: '/my/own/path'", "disk-full"),
    ],
)
def test_search_puts_the_best_entry_first(words, first):
    assert load_catalogue().search(words)[0].id == first


@pytest.mark.parametrize("words", ["", "zebra crossing", "the", "accuracy is bad", "training is slow"])
def test_search_can_find_nothing(words):
    assert load_catalogue().search(words) == []


@pytest.mark.parametrize("words", ["hang", "my training is hanging", "job gets stuck"])
def test_a_hang_finds_the_entries_on_waiting_ranks(words):
    assert {entry.category for entry in load_catalogue().search(words)[:2]} == {"collective"}
