"""Storage options reach only the protocol that they were given for. Every store is in memory."""

from collections import defaultdict

import pytest
from fsspec.implementations.memory import MemoryFileSystem
from jobs import numbered, write_jsonl

from prefect_chunks import Loader, map_direct, plan
from prefect_chunks.storage.access import job_folder, options_for
from prefect_chunks.storage.errors import UsageError
from prefect_chunks.storage.export import export
from prefect_chunks.storage.folder import Folder, open_folder
from prefect_chunks.storage.job import Job
from prefect_chunks.storage.s3 import S3Folder
from prefect_chunks.storage.versions import read_manifest

AWS = {"key": "id", "secret": "aws-secret", "token": "aws-session"}
TOKEN = {"token": "a-token"}
HF, GS = "hf://datasets/a/b/rows.jsonl", "gs://bucket/rows.jsonl"


@pytest.fixture
def seen(monkeypatch):
    """By protocol, the options that its filesystem was opened with."""
    found = defaultdict(dict)

    def locate(self, name, reading=False):
        protocol, _, path = self.path(name).partition("://")
        found[protocol].update(self.options)
        return MemoryFileSystem(), f"/{protocol}/{path}"

    monkeypatch.setattr(Folder, "locate", locate)
    monkeypatch.setattr(MemoryFileSystem, "store", {})
    monkeypatch.setattr(MemoryFileSystem, "pseudo_dirs", [""])
    write_jsonl(HF, numbered([0]))
    write_jsonl(GS, numbered([1]))
    return found


@pytest.mark.parametrize(
    ("options", "places", "sources", "given"),
    [
        (AWS, ["s3://out"], [HF, "s3a://in"], ["s3://out", "s3a://in"]),
        (AWS, ["out"], [HF, "s3://in", "https://host/a"], ["s3://in"]),
        (AWS, ["out", "s3://work"], [HF], ["s3://work"]),
        (AWS, ["gs://out", "s3://work"], ["s3://in"], ["s3://work", "s3://in"]),
        (AWS, ["out"], [HF], []),
        (AWS, ["oss://out"], [HF], ["oss://out"]),
        ({"anon": True}, ["out"], [HF, "s3://in"], ["s3://in"]),
        (TOKEN, ["s3://out"], [HF], ["s3://out"]),
        (TOKEN, ["gs://out", "s3://work"], [HF, "gcs://in"], ["gs://out", "gcs://in"]),
        (TOKEN, ["out"], ["in", HF], [HF]),
        ({"s3": AWS}, ["out"], ["simplecache::s3://in", HF], ["simplecache::s3://in"]),
    ],
)
def test_options_go_to_one_protocol(options, places, sources, given):
    found = {url: options_for(url, options, places, sources) for url in places + sources}
    assert {url: own for url, own in found.items() if own} == dict.fromkeys(given, options)


@pytest.mark.parametrize(
    ("output", "options", "expected"),
    [
        ("gs://out", {"storage_options": TOKEN}, {"gs": TOKEN}),
        ("gs://out", {"storage_options": AWS}, {}),
        ("gs://out", {"source_storage_options": {"hf": TOKEN}}, {"hf": TOKEN}),
        ("gs://out", {"storage_options": TOKEN, "checkpoints": "az://work"}, {"gs": TOKEN}),
        (None, {"storage_options": TOKEN, "checkpoints": "az://work"}, {"az": TOKEN}),
        (None, {"storage_options": {**AWS, "hf": TOKEN}}, {"hf": TOKEN}),
    ],
)
def test_a_job_opens_each_store_with_its_own_options(seen, out, output, options, expected):
    assert plan([HF, GS], None, output or out, **options).rows == 2
    assert {protocol: own for protocol, own in seen.items() if own} == expected


def test_options_that_could_be_for_either_source_are_refused_before_any_request(seen, out):
    with pytest.raises(UsageError, match=r"hf and gs.*\{'hf': \{\.\.\.\}\}"):
        plan([HF, GS], None, out, storage_options=TOKEN)
    assert not any(seen.values())


def test_checkpoints_on_s3_get_the_keys_of_a_local_job(out, monkeypatch):
    monkeypatch.setattr(S3Folder, "list", lambda self: {})
    assert Job.read(open_folder(out), "s3://work", AWS).checkpoints.options == AWS


def test_a_loader_opens_each_store_with_its_own_options(seen, tmp_path):
    loader = Loader([[HF, GS]], 2, storage_options={**AWS, "gs": TOKEN}, cache_dir=tmp_path)
    assert [batch["n"].tolist() for batch in loader] == [[0, 1]]
    assert seen == {"hf": {}, "gs": TOKEN}


def test_an_export_to_another_protocol_does_not_get_the_jobs_options(seen):
    result = map_direct(HF, None, "gs://out", storage_options=TOKEN, workers=0)
    assert result.load().to_list() == numbered([0])
    job = job_folder("gs://out", TOKEN)
    assert export(job, read_manifest(job), "hf://datasets/a/b/out.jsonl", TOKEN).rows == 1
    assert seen == {"hf": {}, "gs": TOKEN}
