"""Mounts, web servers, the Hub and SFTP, where they differ from a plain disk and from S3."""

import errno
import json
import os
import pickle
import stat
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import aiohttp
import pytest
import servers
from jobs import drain, environment, files, numbered, run, script, squared, squarer, write_jsonl

from prefect_chunks import Loader, StepCheckpoints, load, map_direct
from prefect_chunks.storage.errors import StorageError
from prefect_chunks.storage.folder import open_folder


class Site(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        """Stay silent."""

    def do_HEAD(self):
        self.send_response(200)
        self.send_header("Content-Length", sum(map(len, self.body())))
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        for piece in self.body():
            self.wfile.write(piece)
            time.sleep(self.server.pause)

    def body(self):
        return [b'{"n": %d}\n' % n for n in range(8)]


class Hub(Site):
    """A repository to which a file is added each time that the test asks for /commit."""

    def body(self):
        names = [f"{n}.txt" for n in range(self.server.commits)]
        tree = [{"type": "file", "path": name, "size": 1, "oid": "0"} for name in names]
        return [json.dumps(tree if "/tree/" in self.path else {"id": "a/b", "sha": "0"}).encode()]

    def do_GET(self):
        self.server.commits += self.path == "/commit"
        super().do_GET()


@contextmanager
def serving(handler, pause=0):
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.pause, server.commits = pause, 0
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def test_a_web_download_fails_on_silence_and_not_on_length(monkeypatch):
    monkeypatch.setattr(aiohttp.client, "DEFAULT_TIMEOUT", aiohttp.ClientTimeout(total=0.3))
    with serving(Site, pause=0.15) as url:
        assert next(iter(Loader(f"{url}/rows.jsonl", 8)))["n"].tolist() == list(range(8))
        monkeypatch.setattr("prefect_chunks.storage.folder._WEB_SILENCE_SECONDS", 0.05)
        with pytest.raises(StorageError, match="no answer in time"):
            open_folder(url).read("rows.jsonl")


def test_the_hub_is_listed_afresh_in_one_process(tmp_path):
    code = """
        import os, urllib.request
        from prefect_chunks.sources.listing import list_inputs
        from prefect_chunks.storage.folder import open_folder

        folder = open_folder("hf://datasets/a/b")
        for count in (lambda: len(folder.list()), lambda: len(list_inputs(folder.path("*.txt")))):
            for _ in range(2):
                urllib.request.urlopen(os.environ["HF_ENDPOINT"] + "/commit")
                print(count())
    """
    with serving(Hub) as url:
        settings = environment(HF_ENDPOINT=url, HF_HOME=str(tmp_path / "hf"))
        assert run(script(tmp_path / "list.py", code), env=settings).stdout == "1\n2\n3\n4\n"


def test_a_subfolder_that_fails_to_list_is_an_error(tmp_path):
    for name in ("in/a/rows.jsonl", "in/b/c/rows.jsonl", "in/b/c/.unlistable"):
        write_jsonl(tmp_path / name, numbered([1]))
    with servers.sftp(tmp_path) as url:
        folder = open_folder(f"{url}/in", servers.SFTP_LOGIN)
        assert (list(folder.list("a")), folder.sub("absent").list()) == (["a/rows.jsonl"], {})
        with pytest.raises(StorageError, match="Permission denied"):
            folder.list()


def test_a_server_that_cannot_be_reached_is_a_storage_error():
    with pytest.raises(StorageError, match="Could not reach"):
        open_folder(f"sftp://127.0.0.1:{servers.free_port()}/a", servers.SFTP_LOGIN).stat("b")


def test_a_job_over_sftp_calls_only_for_new_rows(tmp_path, log):
    with servers.sftp(tmp_path) as url:
        options = {"storage_options": servers.SFTP_LOGIN, "chunk_size": 2, "workers": 1}
        for count, called in ((4, [0, 1, 2, 3]), (6, [4, 5])):
            write_jsonl(tmp_path / "in/rows.jsonl", numbered(range(count)))
            result = map_direct(f"{url}/in", squarer(log), f"{url}/out", **options)
            assert (result.load().to_list(), drain(log)) == (squared(range(count)), called)


def test_a_mount_need_not_sync_folders_but_must_sync_files(tmp_path, monkeypatch):
    def fsync(descriptor):
        if fails(os.fstat(descriptor).st_mode):
            raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, "fsync", fsync)
    folder, fails, code = open_folder(tmp_path), stat.S_ISDIR, errno.EINVAL
    folder.write("a/file", [b"x"])
    checkpoints = StepCheckpoints(tmp_path / "models")
    with checkpoints.save(1) as path:
        path.write_text("weights")
    assert (folder.read("a/file"), checkpoints.latest().step) == (b"x", 1)
    for fails, code in ((stat.S_ISDIR, errno.EIO), (stat.S_ISREG, errno.EINVAL)):  # noqa: B007
        with pytest.raises(StorageError):
            folder.write("a/file", [b"y"])


def test_working_on_a_loaded_dataset_leaves_no_files_in_the_job(out, tmp_path):
    map_direct(numbered(range(6)), None, out, chunk_size=2, workers=0)
    before, dataset = files(out), load(out)
    assert dataset.map(lambda row: {"m": -row["n"]})["m"][-1] == -5
    odd = dataset.select(range(3, 6)).filter(lambda row: row["n"] % 2)
    assert odd.sort("n", reverse=True).flatten_indices()["n"][:] == [5, 3]
    code = f"""
        import pickle, sys
        from prefect_chunks import load
        print(pickle.dumps(load({out!r})).hex())
    """
    outlived = pickle.loads(bytes.fromhex(run(script(tmp_path / "dump.py", code)).stdout))
    assert outlived.map(lambda row: {"m": 1}, num_proc=2)["n"][:] == list(range(6))
    assert files(out) == before
