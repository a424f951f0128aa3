"""`hf://` sources, through the real client and a loopback stand-in for the Hub."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlparse

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from jobs import environment, numbered, run, script
from reading import rows_of

from prefect_chunks import load


class Hub(BaseHTTPRequestHandler):
    """One repository, whose files are in its `data` folder."""

    def log_message(self, *arguments):
        """Stay silent."""

    def _reply(self, status, body):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        self.send_header("Content-Length", len(body))
        self.end_headers()
        self.wfile.write(body)

    def _entries(self):
        files = [
            {"type": "file", "path": name, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
            for name, data in self.server.files.items()
        ]
        return [{"type": "directory", "path": "data", "oid": "0"}, *files]

    def do_GET(self):
        url = urlparse(self.path)
        path = unquote(url.path)
        if found := re.fullmatch("/datasets/owner/rows/resolve/main/(.*)", path):
            start, end = re.findall(r"\d+", self.headers.get("Range", "0-999999999"))
            return self._reply(206, self.server.files[found[1]][int(start) : int(end) + 1])
        if found := re.fullmatch("/api/datasets/owner/rows/tree/main/?(.*)", path):
            deep = "recursive=true" in url.query.lower()
            entries = self._entries()
            return self._reply(200, entries[1:] if found[1] else entries if deep else entries[:1])
        self._reply(200, {"id": "owner/rows", "sha": "0" * 40})

    def do_POST(self):
        wanted = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())["paths"]
        self._reply(200, [entry for entry in self._entries() if entry["path"] in wanted])


def test_a_hub_dataset_is_read_and_an_edit_of_the_same_size_costs_one_call(tmp_path, out):
    table = pa.BufferOutputStream()
    pq.write_table(pa.Table.from_pylist(numbered([1, 2])), table)
    code = f"""
        from prefect_chunks import map_direct
        source = "hf://datasets/owner/rows/data/*"
        print(map_direct(source, lambda row: {{"twice": 2 * row["n"]}}, {out!r}).calls)
    """
    job = script(tmp_path / "job.py", code)
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        settings = environment(
            HF_ENDPOINT=f"http://127.0.0.1:{hub.server_port}", HF_HOME=str(tmp_path / "hf")
        )
        for last, calls in ((4, 4), (5, 1)):
            lines = b'{"n": 3}\n{"n": %d}\n' % last
            hub.files = {"data/2.parquet": table.getvalue().to_pybytes(), "data/10.jsonl": lines}
            assert run(job, env=settings).stdout.split() == [str(calls)]
            assert load(out)["twice"][:] == [2, 4, 6, 2 * last]
        hub.shutdown()


@pytest.mark.parametrize("pattern", ["data", "data/*.jsonl", "data/1.jsonl"])
def test_a_second_listing_in_one_process_sees_the_hub_as_it_is_now(pattern):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        options = {"endpoint": f"http://127.0.0.1:{hub.server_port}", "token": False}
        try:
            for count in (1, 2):
                hub.files = {"data/1.jsonl": b'{"n": 1}\n' * count}
                rows = rows_of(f"hf://datasets/owner/rows/{pattern}", options_of=lambda _: options)
                assert rows == [{"n": 1}] * count
        finally:
            hub.shutdown()
