"""Published versions: keeping, pruning, rolling back, and surviving damage."""

import json
import os
import uuid

import datasets
import pytest
from jobs import drain, failing, files, numbered, squared, squarer

from prefect_chunks import load, map_direct
from prefect_chunks.cli import main
from prefect_chunks.storage.errors import (
    DamageError,
    NewerFormatError,
    NotPublishedError,
    RunFailedError,
    SourceError,
)
from prefect_chunks.storage.folder import open_folder
from prefect_chunks.storage.versions import read_manifest


def publish(numbers, output, log, **options):
    return map_direct(numbered(numbers), squarer(log), output, chunk_size=2, workers=0, **options)


def test_versions_share_files_and_are_pruned_only_after_a_commit(place, log):
    publish(range(4), place, log)
    assert len(load(place)) == 4
    publish(range(6), place, log)
    assert [load(place, v).to_list() for v in (1, 2, None)] == [
        squared(range(n)) for n in (4, 6, 6)
    ]
    assert len(files(f"{place}/data")) == 2
    failing(log, 13)
    with pytest.raises(RunFailedError):
        publish(range(10, 14), place, log, keep_versions=1)
    assert len(load(place, version=1)) == 4
    failing(log)
    publish(range(10, 14), place, log, keep_versions=1)
    assert len(files(f"{place}/data")) == 1
    with pytest.raises(NotPublishedError, match="It keeps 3"):
        load(place, version=2)


def test_a_rollback_publishes_old_files_as_a_new_version(place, log):
    publish(range(4), place, log)
    publish(range(10, 14), place, log)
    data = files(f"{place}/data")
    assert main(["rollback", place, "1"]) == 0
    assert (read_manifest(open_folder(place)).version, files(f"{place}/data")) == (3, data)
    assert load(place).to_list() == datasets.load_from_disk(place).to_list() == squared(range(4))
    assert publish(range(10, 14), place, log).calls == 0


def test_a_source_that_lost_over_half_its_rows_is_refused_without_force(out, log):
    publish(range(10), out, log)
    with pytest.raises(SourceError, match=r"4 rows.*10.*force=True"):
        publish(range(20, 24), out, log)
    assert (len(drain(log)), len(load(out))) == (10, 10)
    assert publish(range(4), out, log, force=True).load().to_list() == squared(range(4))


def flip(folder, name, at):
    content = bytearray(folder.read(name))
    content[at] ^= 1
    folder.write(name, [content])


@pytest.mark.parametrize("harm", ["flip", "cut"])
def test_damage_is_named_and_only_the_damaged_chunk_is_redone(place, log, harm):
    publish(range(8), place, log)
    folder = open_folder(place)
    (file,) = read_manifest(folder).files
    if harm == "flip":
        flip(folder, file.name, file.part.sections[3].data.end - 9)
    else:
        folder.write(file.name, [folder.read(file.name)[: file.part.sections[3].ledger.start]])
    with pytest.raises(DamageError, match=file.name):
        load(place)
    drain(log)
    assert publish(range(8), place, log).load().to_list() == squared(range(8))
    assert drain(log) == [6, 7]
    assert main(["verify", place]) == 0


def test_verify_finds_rot_that_leaves_no_trace_and_the_next_run_mends_it(out, log, capsys):
    publish(range(8), out, log)
    folder = open_folder(out)
    (file,) = read_manifest(folder).files
    before = os.stat(folder.path(file.name))
    flip(folder, file.name, file.part.sections[0].data.end - 9)
    os.utime(folder.path(file.name), ns=(before.st_atime_ns, before.st_mtime_ns))
    assert main(["verify", out, "--json"]) == 1
    assert file.name in capsys.readouterr().out
    result = publish(range(8), out, log)
    assert (result.calls, result.load().to_list()) == (2, squared(range(8)))


@pytest.mark.parametrize("harm", ["flip", "delete"])
@pytest.mark.parametrize("victim", ["state.json", "_versions/0", "_versions/plan", "_versions/job"])
def test_damage_to_any_record_costs_no_calls(out, log, victim, harm):
    publish(range(4), out, log)
    folder = open_folder(out)
    (name,) = (name for name in files(out) if name.startswith(victim))
    flip(folder, name, 40) if harm == "flip" else folder.delete([name])
    result = publish(range(4), out, log)
    assert (result.calls, datasets.load_from_disk(out).to_list()) == (0, squared(range(4)))


@pytest.mark.parametrize(
    ("keep", "also"), [(2, "the plan"), (1, "the plan"), (2, "the state's hint")]
)
def test_losing_the_manifest_of_a_refresh_keeps_the_refreshed_rows(out, keep, also):
    def run(**options):
        options |= {"workers": 0, "keep_versions": keep}
        return map_direct(range(4), lambda row: {"id": uuid.uuid4().hex}, out, **options)

    run()
    fresh, folder = run(refresh=True).load().to_list(), open_folder(out)
    folder.delete([name for name in files(out) if name.startswith("_versions/000002")])
    if also == "the state's hint":
        state = json.loads(folder.read("state.json"))
        del state["_prefect_chunks"]["generation"]
        folder.write("state.json", [json.dumps(state).encode()])
    else:
        folder.delete(["_versions/plan.json"])
    result = run()
    assert (result.calls, result.load().to_list()) == (0, fresh)


@pytest.mark.parametrize("victim", ["state.json", "_versions/0"])
def test_a_newer_format_is_refused_untouched(out, log, victim):
    publish(range(4), out, log)
    folder = open_folder(out)
    (name,) = (name for name in files(out) if name.startswith(victim))
    newer = (
        folder.read(name)
        .replace(b'"format":2', b'"format":3')
        .replace(b'"format": 2', b'"format": 3')
    )
    folder.write(name, [newer])
    before = files(out)
    for action in (lambda: load(out), lambda: publish(range(6), out, log)):
        with pytest.raises(NewerFormatError, match=r"format 3.*Upgrade"):
            action()
    assert files(out) == before
