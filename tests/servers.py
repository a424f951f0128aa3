"""Starting real servers on loopback, for the tests and the benchmarks."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import contextmanager, suppress

KEY, SECRET = "test-access-key", "test-secret-key"


def hub_timeout():
    """The machine's, cut to a day. The Hub's client fails at once on one of more than 24 days."""
    return {"HF_HUB_ETAG_TIMEOUT": str(min(int(os.environ.get("HF_HUB_ETAG_TIMEOUT", 10)), 86400))}


def isolated_environment(prefect_home):
    return hub_timeout() | {
        "DO_NOT_TRACK": "1",
        "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
        "PREFECT_HOME": str(prefect_home),
        "PREFECT_PROFILES_PATH": os.path.join(prefect_home, "profiles.toml"),
        "PREFECT_API_URL": "",
        "PREFECT_CHUNKS_CACHE": os.path.join(prefect_home, "loader-cache"),
        "PREFECT_CHUNKS_OUTAGE_SECONDS": "1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_ENDPOINT_URL": "http://127.0.0.1:1",
        "OPENAI_BASE_URL": "http://127.0.0.1:1/v1",
        "OPENAI_API_KEY": "test-openai-key",
        "ANTHROPIC_BASE_URL": "http://127.0.0.1:1",
        "ANTHROPIC_API_KEY": "test-anthropic-key",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "HF_UPDATE_DOWNLOAD_COUNTS": "false",
    }


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_until(condition, seconds=60, what="the condition"):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited {seconds} s for {what}"
        time.sleep(0.05)
    return value


@contextmanager
def process(command, **options):
    """A process in a group of its own, all of which ends with the block."""
    child = subprocess.Popen(list(map(str, command)), start_new_session=True, **options)
    try:
        yield child
    finally:
        with suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)
        child.wait()


@contextmanager
def http(command, health, environment):
    def answers():
        assert child.poll() is None, f"{command} exited"
        with suppress(OSError), urllib.request.urlopen(health, timeout=5):
            return True

    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with process(command, env={**os.environ, **environment}, **quiet) as child:
        wait_until(answers, 240, health)
        yield


@contextmanager
def s3(folder):
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    if minio := os.environ.get("MINIO_BINARY"):
        command = [minio, "server", folder, "--address", f"127.0.0.1:{port}"]
        environment = {
            "MINIO_ROOT_USER": KEY,
            "MINIO_ROOT_PASSWORD": SECRET,
            "MINIO_BROWSER": "off",
            "MINIO_UPDATE": "off",
        }
        server = http(command, f"{url}/minio/health/cluster", environment)
    else:
        server = http([sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", port], url, {})
    with server:
        yield url


_SFTP_SERVER = """
import asyncio, os, sys, asyncssh

class Login(asyncssh.SSHServer):
    def password_auth_supported(self):
        return True

    def validate_password(self, *login):
        return list(login) == sys.argv[3:]

class Files(asyncssh.SFTPServer):
    def scandir(self, path):
        if os.path.exists(self.map_path(path + b"/.unlistable")):
            raise asyncssh.SFTPPermissionDenied("Permission denied")
        return super().scandir(path)

async def serve():
    key = asyncssh.generate_private_key("ssh-ed25519")
    files = lambda channel: Files(channel, chroot=sys.argv[1])
    await asyncssh.listen(
        "127.0.0.1", int(sys.argv[2]), server_factory=Login, server_host_keys=[key],
        sftp_factory=files, gss_host=None,
    )
    print("listening", flush=True)
    await asyncio.Event().wait()

asyncio.run(serve())
"""
SFTP_LOGIN = {"username": KEY, "password": SECRET, "allow_agent": False, "look_for_keys": False}


@contextmanager
def sftp(folder):
    """Serves a folder, to `SFTP_LOGIN`. A subfolder with a file `.unlistable` refuses listings."""
    port = free_port()
    command = [sys.executable, "-c", _SFTP_SERVER, folder, port, KEY, SECRET]
    with process(command, stdout=subprocess.PIPE) as child, child.stdout:
        assert child.stdout.readline() == b"listening\n"
        yield f"sftp://127.0.0.1:{port}"


def is_minio():
    return "MINIO_BINARY" in os.environ


def s3_client(url):
    import botocore.session

    return botocore.session.get_session().create_client("s3", endpoint_url=url)


@contextmanager
def prefect(home=None, ui=False):
    port = free_port()
    url = f"http://127.0.0.1:{port}/api"
    command = [sys.executable, "-m", "prefect", "server", "start", "--host", "127.0.0.1"]
    command += ["--port", port, "--ui" if ui else "--no-ui"]
    with tempfile.TemporaryDirectory() as scratch:
        environment = {**isolated_environment(home or scratch), "PREFECT_API_URL": url}
        with http(command, f"{url}/health", environment):
            yield url
