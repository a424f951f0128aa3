"""S3 as services really behave: outages, slow replies, conditions, policies, roles and TLS."""

import json
import os
import pickle
import ssl
import time
from datetime import UTC, datetime

import pytest
import servers
import trustme
from jobs import drain, numbered, run, script, squared, squarer, write_jsonl
from proxy import proxy

from prefect_chunks import Loader, load, map_direct
from prefect_chunks.flows.credentials import _from_aws
from prefect_chunks.storage.errors import StorageError, UsageError
from prefect_chunks.storage.folder import open_folder

ONE_TRY = {"retries": {"total_max_attempts": 1}}
ROLE = "arn:aws:iam::123456789012:role/writer"


@pytest.fixture
def front(s3_server):
    with proxy(s3_server) as server:
        yield server


@pytest.fixture
def patient(monkeypatch):
    monkeypatch.setenv("PREFECT_CHUNKS_OUTAGE_SECONDS", "60")


def behind(front, bucket, **config):
    return open_folder(bucket, {"endpoint_url": front.url, "config_kwargs": config})


def fail_next(front, fault, count):
    faults = iter([fault] * count)
    front.fault = lambda method, path: next(faults, None)


def job(front, bucket, transform):
    options = {"storage_options": {"endpoint_url": front.url}, "chunk_size": 2, "workers": 0}
    return map_direct(numbered(range(6)), transform, bucket, **options)


@pytest.mark.usefixtures("patient")
@pytest.mark.parametrize("fault", [500, 409])
def test_every_operation_outlasts_the_retries_of_the_libraries(front, bucket, fault):
    folder = behind(front, bucket, **ONE_TRY)
    folder.write("file", [b"old"])
    operations = [
        lambda: folder.write("other", [b"x"]) is None,
        lambda: folder.swap("new", b"x", None),
        lambda: folder.read("file") == b"old",
        lambda: folder.delete(["other"]) is None,
        lambda: sorted(folder.list()) == ["file", "new"],
    ]
    for operation in operations:
        fail_next(front, fault, 2)
        assert operation()


@pytest.mark.usefixtures("patient", "prefect_server")
def test_a_job_rides_out_an_outage_longer_than_its_lease(front, bucket, log, monkeypatch):
    monkeypatch.setenv("PREFECT_CHUNKS_LEASE_SECONDS", "1")
    began = []

    def outage(method, path):
        if method == "PUT" and "_checkpoints" in path:
            began.append(time.monotonic())
        return 500 if began and time.monotonic() < began[0] + 3 else None

    front.fault = outage
    assert job(front, bucket, squarer(log)).version == 1
    assert (load(bucket).to_list(), drain(log)) == (squared(range(6)), list(range(6)))


def test_a_long_outage_is_waited_for_once_and_the_next_one_again(front, bucket):
    folder = behind(front, bucket, **ONE_TRY)
    front.fault = lambda method, path: 500
    for _ in range(2):
        front.requests.clear()
        with pytest.raises(StorageError, match="What is stored is safe"):
            folder.list()
    assert len(front.requests) == 1
    for failures in (0, 2):
        fail_next(front, 500, failures)
        assert folder.list() == {}


def test_a_refusal_or_a_wrong_address_is_not_waited_for(front, bucket, monkeypatch):
    monkeypatch.setenv("PREFECT_CHUNKS_OUTAGE_SECONDS", "inf")
    nowhere = {"endpoint_url": f"http://127.0.0.1:{servers.free_port()}", "config_kwargs": ONE_TRY}
    forbidden = behind(front, bucket)
    assert forbidden.list() == {}
    front.fault = lambda method, path: 403
    for folder in (forbidden, open_folder(f"{bucket}-absent"), open_folder(bucket, nowhere)):
        with pytest.raises(StorageError):
            folder.write("file", [b"x"])


@pytest.mark.usefixtures("patient")
def test_a_worker_that_starts_in_an_outage_waits_too(front, bucket, tmp_path):
    folder = behind(front, bucket, **ONE_TRY)
    folder.write("file", [b"x"])
    fail_next(front, "reset", 12)
    code = f"import pickle; print(pickle.loads({pickle.dumps(folder)!r}).read('file'))"
    assert run(script(tmp_path / "worker.py", code)).stdout == "b'x'\n"


def test_a_read_fails_on_silence_and_not_on_length(front, bucket, monkeypatch):
    monkeypatch.setattr("prefect_chunks.storage.s3._SLOWEST_BYTES_PER_SECOND", 1 << 40)
    folder, content = behind(front, bucket, read_timeout=0.6), os.urandom(1000)
    open_folder(bucket).write("file", [content])
    front.fault = lambda method, path: "drip"
    assert folder.read("file") == content
    fail_next(front, "stall", 1)
    assert folder.read("file", 10, 500) == content[10:500]
    front.fault = lambda method, path: "stall"
    with pytest.raises(StorageError, match=r"(?i)timeout|in time"):
        folder.read("file")


def test_a_store_that_takes_etags_without_quotes_publishes(front, bucket, log):
    front.condition = lambda header, value: 412 if '"' in value else None
    assert job(front, bucket, None).version == 1
    assert job(front, bucket, squarer(log)).version == 2
    assert load(bucket).to_list() == squared(range(6))
    folder = behind(front, bucket)
    first = folder.swap("file", b"first", None)
    assert folder.swap("file", b"second", first)
    assert folder.swap("file", b"late", first) is None


@pytest.mark.parametrize(
    ("answers", "cause"),
    [
        ({"If-Match": 501, "If-None-Match": 501}, "does not support"),
        ({"If-Match": 501}, "does not support"),
        ({"If-Match": 412}, "refuses"),
        ({"If-Match": "ignore"}, "ignores"),
        ({"If-None-Match": "ignore"}, "ignores"),
    ],
)
def test_a_store_without_conditions_is_refused_before_any_call(
    front, bucket, log, monkeypatch, answers, cause
):
    front.condition = lambda header, value: answers.get(header)
    with pytest.raises(UsageError, match=f"{cause}.*PREFECT_CHUNKS_CONDITIONAL_WRITES=0"):
        job(front, bucket, squarer(log))
    assert drain(log) == []
    monkeypatch.setenv("PREFECT_CHUNKS_CONDITIONAL_WRITES", "0")
    assert job(front, bucket, squarer(log)).load().to_list() == squared(range(6))


def test_a_forbidden_key_is_absent_only_if_a_listing_shows_that(front, bucket):
    open_folder(bucket).write("data/file", [b"x"])
    folder = behind(front, bucket)
    front.fault = lambda method, path: None if "prefix=data%2F" in path else 403
    assert folder.stat("data") is folder.stat("data/absent") is None
    with pytest.raises(FileNotFoundError):
        folder.read("data/absent")
    for name in ("data/file", "elsewhere"):
        with pytest.raises(StorageError):
            folder.stat(name)


@pytest.mark.slow
@pytest.mark.skipif(not servers.is_minio(), reason="moto enforces no policy")
def test_a_job_works_under_a_policy_for_its_prefixes(bucket, log):
    write_jsonl(f"{bucket}/in/rows.jsonl", numbered(range(4)))
    arn, prefixes = bucket.replace("s3://", "arn:aws:s3:::"), ["in/*", "out/*"]
    objects = {
        "Action": ["s3:GetObject", "s3:PutObject", "s3:DeleteObject"],
        "Resource": [f"{arn}/{prefix}" for prefix in prefixes],
    }
    listing = {
        "Action": ["s3:ListBucket"],
        "Resource": [arn],
        "Condition": {"StringLike": {"s3:prefix": prefixes}},
    }
    statements = [{"Effect": "Allow", **statement} for statement in (objects, listing)]
    policy = json.dumps({"Version": "2012-10-17", "Statement": statements})
    options = _from_aws({"assume_role_arn": ROLE, "assume_role_kwargs": {"Policy": policy}})
    with pytest.raises(StorageError, match="Access Denied"):
        open_folder(bucket, options).list()
    for source in ("in", "in/", "in/*.jsonl"):
        result = map_direct(
            f"{bucket}/{source}", squarer(log), f"{bucket}/out", storage_options=options, workers=1
        )
        assert result.load().to_list() == squared(range(4))
    for source in ("in", "out"):
        (batch,) = Loader(f"{bucket}/{source}", 4, storage_options=options)
        assert batch["n"].tolist() == [0, 1, 2, 3]


def test_a_blocks_role_signs_every_request_and_is_renewed(front, bucket, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", front.url)
    block = {
        "aws_access_key_id": servers.KEY,
        "aws_secret_access_key": servers.SECRET,
        "assume_role_arn": ROLE,
        "assume_role_kwargs": {"DurationSeconds": 900, "RoleSessionName": None},
    }
    folder = pickle.loads(pickle.dumps(open_folder(bucket, _from_aws(block))))
    folder.write("file", [b"x"])
    front.logins.clear()
    assert folder.read("file") == b"x"
    (temporary,) = front.logins
    assert (temporary != servers.KEY, front.requests.count(("POST", "/"))) == (True, 1)
    keys = folder.locate("")[0].session._credentials
    keys._expiry_time = datetime.now(UTC)
    assert folder.read("file") == b"x"
    assert front.requests.count(("POST", "/")) == 2


def test_a_role_that_is_not_granted_is_named(front, bucket, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL_STS", front.url)
    front.fault = lambda method, path: 403
    with pytest.raises(StorageError, match=f"role {ROLE}s was not granted"):
        open_folder(bucket, _from_aws({"assume_role_arn": f"{ROLE}s"})).list()


def test_a_blocks_tls_settings_are_used(s3_server, bucket, tmp_path):
    authority, tls = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    open_folder(bucket).write("file", [b"x"])

    def read(**settings):
        client = {"endpoint_url": secure.url, "config": ONE_TRY, **settings}
        return open_folder(bucket, _from_aws({"aws_client_parameters": client})).read("file")

    with proxy(s3_server, tls=tls) as secure:
        with pytest.raises(StorageError, match="CERTIFICATE_VERIFY_FAILED"):
            read()
        assert read(verify_cert_path=str(tmp_path / "ca.pem")) == read(verify=False) == b"x"
    plain = open_folder(bucket, _from_aws({"aws_client_parameters": {"use_ssl": False}}))
    assert plain.locate("")[0].use_ssl is False
