"""Real servers on loopback, and an environment in which nothing reaches any other host."""

import compileall
import importlib
import os
import sys
import tempfile
import uuid

import pytest
import servers

import prefect_chunks

os.environ.update(servers.isolated_environment(tempfile.mkdtemp(prefix="prefect-home-")))
# Under PYTHONDONTWRITEBYTECODE, each of the hundreds of child processes would compile the package.
compileall.compile_dir(prefect_chunks.__path__[0], quiet=1)


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    """The URL of an S3 server: MinIO if MINIO_BINARY names it, else moto."""
    with servers.s3(tmp_path_factory.mktemp("s3")) as url:
        os.environ["AWS_ENDPOINT_URL"] = url
        yield url


@pytest.fixture
def bucket(s3_server):
    """The URL of a new bucket, which needs no storage options."""
    name = f"test-{uuid.uuid4().hex}"
    servers.s3_client(s3_server).create_bucket(Bucket=name)
    return f"s3://{name}"


@pytest.fixture(params=["disk", pytest.param("s3", marks=pytest.mark.slow)])
def place(request, tmp_path):
    """An empty folder on disk, then one on S3. Against moto, those take a sixth of all the time."""
    return request.getfixturevalue("bucket") if request.param == "s3" else str(tmp_path / "place")


@pytest.fixture
def out(tmp_path):
    return str(tmp_path / "out")


@pytest.fixture
def import_anew(tmp_path, monkeypatch):
    """Makes some code a module, in a project that is the current folder, as a new process would."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    name = f"job_{uuid.uuid4().hex}"

    def import_anew(code):
        (tmp_path / f"{name}.py").write_text(code)
        sys.modules.pop(name, None)
        return importlib.import_module(name)

    yield import_anew
    sys.modules.pop(name, None)


@pytest.fixture
def log(tmp_path):
    """A file in which a transform notes its calls."""
    return str(tmp_path / "calls.log")


@pytest.fixture(scope="session")
def prefect_server():
    """The API URL of a Prefect server, which this process and its children then use."""
    from prefect.settings import PREFECT_API_URL, temporary_settings

    with servers.prefect() as url, temporary_settings({PREFECT_API_URL: url}):
        os.environ["PREFECT_API_URL"] = url
        yield url


@pytest.fixture
def provider(monkeypatch):
    """A stand-in for OpenAI and Anthropic, at which both SDKs point. Retries and polls are quick."""
    from provider import serving

    from prefect_chunks.engine.execution import calling
    from prefect_chunks.llm import batches

    monkeypatch.setattr(calling, "_FIRST_BACKOFF", 0.005)
    monkeypatch.setattr(batches, "FIRST_PAUSE", 0.005)
    monkeypatch.setattr(batches, "LISTING_SECONDS", 0.05)
    with serving() as stand_in:
        for name, value in stand_in.environment.items():
            monkeypatch.setenv(name, value)
        yield stand_in
