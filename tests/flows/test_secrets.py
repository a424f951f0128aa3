"""Prefect, logs and a job's files see summaries: never secrets, and never rows from memory."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import servers
from operating import Api, Project

from prefect_chunks import ChunksError, map_chunks
from prefect_chunks.storage.redact import redact, secrets_in, without_secrets

LAST_TASK = {"name": {"any_": ["the end"]}}
SECRETS = {
    "argument": "arg-0f3a9c5e7b1d",
    "wrong_key": "wrong/9d2c4b6a+8e0f",
    "signature": "sig7c1e5a3f9b2d",
    "password": "pass4b8d2f6a0c3e",
    "block": "block-5e9a1c7f3b0d",
    "row": "row-2a6c0e4b8d1f",
}


@pytest.fixture(scope="module")
def aftermath(tmp_path_factory, s3_server):
    """What each scenario of secret_runs.py ended with, and every byte that the runs left anywhere."""
    folder = tmp_path_factory.mktemp("secrets")
    project, home, bucket = Project(folder / "project"), folder / "server", "secret-runs"
    s3 = servers.s3_client(s3_server)
    s3.create_bucket(Bucket=bucket)
    home.mkdir()
    with servers.prefect(home) as url:
        printed = project.run(
            sys.executable,
            Path(__file__).parents[1] / "secret_runs.py",
            json.dumps(SECRETS),
            f"s3://{bucket}",
            PREFECT_API_URL=url,
            PREFECT_HOME=str(folder / "client"),
            AWS_ACCESS_KEY_ID="",
            AWS_SECRET_ACCESS_KEY="",
        )
        api = Api(url)
        api.wait(lambda: api.ask("/task_runs/count", {"task_runs": LAST_TASK}), "the last task")
    shutil.rmtree(project.folder / "private")  # An output that rightly holds the rows from memory.
    places = {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}
    for item in s3.list_objects_v2(Bucket=bucket)["Contents"]:
        places[item["Key"]] = s3.get_object(Bucket=bucket, Key=item["Key"])["Body"].read()
    return json.loads(places["project/endings.json"]), places | {"console": printed.encode()}


@pytest.mark.slow
@pytest.mark.parametrize("name", [*SECRETS, "storage key"])
def test_a_secret_is_in_no_database_log_artifact_traceback_or_file(aftermath, name):
    _, places = aftermath
    database = b"".join(data for place, data in places.items() if "prefect.db" in place)
    for sign in (b"refused the key ***", b"Sample rows", b"chunk 0"):
        assert sign in database  # So the search does see logs, reports and tasks.
    secret = SECRETS.get(name, servers.SECRET).encode()
    assert [place for place, data in places.items() if secret in data] == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("scenario", "ending"),
    [
        ("plain", "20 rows"),
        ("with_options", "20 rows"),
        ("subflow", "20 rows"),
        ("failing", "refused the key ***"),
        ("set_aside", "10 rows"),
        ("failing_import", "refused the key ***"),
        ("signed_url", "20 rows"),
        ("missing_url", "/absent.jsonl"),
        ("refusing_store", "Could not"),
        ("keys_as_credentials", "not its keys"),
        ("aws_block", "20 rows"),
        ("minio_block", "20 rows"),
        ("secret_block", "20 rows"),
        ("absent_block", "Prefect has no block"),
        ("secret_argument", "refused the key ***"),
        ("served", "refused the key ***"),
        ("in_memory", "1 rows"),
    ],
)
def test_runs_with_secrets_end_as_they_would_without(aftermath, scenario, ending):
    assert ending in aftermath[0][scenario]


@pytest.mark.slow
def test_source_and_output_may_be_on_stores_with_different_keys(
    prefect_server, bucket, tmp_path, monkeypatch
):
    from prefect.blocks.system import Secret

    monkeypatch.setattr(servers, "KEY", "other-access-key")
    monkeypatch.setattr(servers, "SECRET", "other-secret-key")
    with servers.s3(tmp_path) as url:
        import s3fs

        keys = {"key": servers.KEY, "secret": servers.SECRET, "endpoint_url": url}
        other = s3fs.S3FileSystem(**keys)
        other.mkdir("input")
        other.pipe("input/rows.jsonl", b'{"a": 1}\n{"a": 2}\n')
        Secret(value=keys).save("other-store", overwrite=True)
        result = map_chunks(
            "s3://input", None, f"{bucket}/out", source_credentials="other-store", workers=1
        )
    assert result.load().to_list() == [{"a": 1}, {"a": 2}]


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "caller"), [("list", "script"), ("DataFrame", "parent flow")])
def test_a_million_rows_pass_although_prefect_limits_parameters(
    prefect_server, tmp_path, kind, caller
):
    import pandas as pd
    from prefect import flow

    def run():
        rows = pd.DataFrame({"n": range(1_000_000)})
        source = rows if kind == "DataFrame" else rows.to_dict("records")
        double = lambda batch: {"twice": [2 * n for n in batch["n"]]}  # noqa: E731
        return map_chunks(source, double, tmp_path / "out", batched=True, workers=0)

    result = (run if caller == "script" else flow(run))()
    assert result.load().data["twice"].to_pylist() == list(range(0, 2_000_000, 2))


def test_a_generator_is_read_whole_even_when_prefect_retries_the_flow(prefect_server, tmp_path):
    marker = tmp_path / "failed-once"

    def flaky(row):
        if not marker.exists():
            marker.touch()
            raise ConnectionError
        return {}

    rows = ({"n": n} for n in range(5))
    result = map_chunks.with_options(retries=1)(rows, flaky, tmp_path / "out", workers=0)
    assert list(result.load()["n"]) == list(range(5))


def test_a_generator_that_a_parent_flow_has_emptied_is_an_error(prefect_server, tmp_path):
    from prefect import flow

    @flow
    def parent(rows):
        return map_chunks(rows, None, tmp_path / "out")

    with pytest.raises(ChunksError, match="already been read"):
        parent({"n": n} for n in range(5))
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    "parameters",
    [
        {"storage_options": {"secret": "hunter2"}},
        {"storage_options": {"key": "hunter2"}},
        {"source_storage_options": {"client_kwargs": {"aws_secret_access_key": "hunter2"}}},
        {"fn_kwargs": {"api_key": "hunter2"}},
        {"fn_kwargs": {"headers": {"Authorization": "Bearer hunter2"}}},
        {"source": ["a.csv", "https://example.com/a.csv?X-Amz-Signature=hunter2"]},
        {"output": "sftp://me:hunter2@example.com/out"},
        {"credentials": {"key": "hunter2"}},
    ],
)
def test_a_deployment_refuses_a_literal_secret_and_says_how_to_use_a_block(parameters):
    with pytest.raises(ChunksError, match="credentials='aws-credentials/NAME'") as refusal:
        map_chunks.to_deployment("leaky", parameters=parameters)
    assert "hunter2" not in str(refusal.value)


def test_a_deployment_keeps_settings_that_only_resemble_secrets():
    parameters = {
        "source": "abfs://container@account.dfs.core.windows.net/rows",
        "fn_kwargs": {"pad_token": "<pad>", "url": "https://example.com/?sort_key=name"},
        "storage_options": {"token": "google_default"},
        "credentials": "secret/prod",
    }
    assert map_chunks.to_deployment("plain", parameters=parameters).parameters == parameters


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("sftp://me:p@ss@host/a", "sftp://me:***@host/a"),
        ("https://t0ken@host/a", "https://***@host/a"),
        ("zip://a::https://me:pw@host/a.zip", "zip://a::https://me:***@host/a.zip"),
        ("at https://host/a?sv=1&sig=a%2Fb: 403", "at https://host/a?sv=1&sig=*** 403"),
        ("https://host/a?code=abc&page=2", "https://host/a?code=***&page=2"),
        ("hf://datasets/squad@v2/a.csv", "hf://datasets/squad@v2/a.csv"),
        ("https://host:80?to=a@b.org", "https://host:80?to=a@b.org"),
    ],
)
def test_a_url_is_shown_without_what_grants_access(text, shown):
    assert redact(text) == shown


@pytest.mark.parametrize("write", [str, repr, json.dumps, lambda text: text.encode()])
def test_a_secret_is_masked_however_a_message_quotes_it(write):
    secret = "first-line\nsecond\\line"
    assert "line" not in redact(f"bad key {write(secret)}", secrets_in({"private_key": secret}))


def test_a_setting_in_a_url_stays_part_of_the_transforms_version():
    url = "https://host/search?sort_key=name&api_key="
    assert without_secrets(url + "hunter2") == url + "***"
