"""A user's project folder for one tool, and the mock model that counts what its runs pay."""

import json
import os
import shutil
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import peers
import psutil
from harness import servers
from inputs import write_jsonl
from rerun_jobs.model import reply_to

JOBS = Path(__file__).parent / "rerun_jobs"


@dataclass(frozen=True)
class Tool:
    script: str
    python: str = sys.executable
    arguments: tuple[str, ...] = ()
    has_batches: bool = True


class Model(ThreadingHTTPServer):
    """An OpenAI-like server. It answers one request at a time, so all tools advance alike."""

    request_queue_size = 1024

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.lock = threading.Lock()
        self.reset()

    def reset(
        self,
        limit: int | None = None,
        at_limit: Callable[[], None] = lambda: None,
        pause: float = 0,
    ) -> None:
        """Count from zero. After `limit` prompts, call `at_limit` and refuse the rest."""
        with self.lock:
            self.paid, self.limit, self.at_limit, self.pause = 0, limit, at_limit, pause

    def admit(self, prompts: int) -> bool:
        with self.lock:
            if self.limit is not None and self.paid >= self.limit:
                self.at_limit()
                return False
            time.sleep(self.pause * prompts)
            self.paid += prompts
            return True


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        # Curator first sends an empty list of messages, to read the rate limits. That is free.
        prompts = request.get("prompt") or [turn["content"] for turn in request["messages"]]
        choices = [
            {
                "text": text,
                "message": {"role": "assistant", "content": text},
                "finish_reason": "stop",
            }
            for text in map(reply_to, prompts)
        ]
        usage = {"prompt_tokens": 1, "completion_tokens": 1, "total_tokens": 2}
        answer = {"model": request.get("model"), "choices": choices, "usage": usage}
        admitted = self.server.admit(len(prompts))
        body = json.dumps(answer if admitted else {"error": "out of credit"}).encode()
        with suppress(ConnectionError):  # The job was killed.
            self.send_response(200 if admitted else 402)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    def log_message(self, *arguments: object) -> None:
        pass


@contextmanager
def serving() -> Iterator[Model]:
    with Model() as model:
        threading.Thread(target=model.serve_forever, daemon=True).start()
        try:
            yield model
        finally:
            model.shutdown()


class Project:
    """The tool's script, its input and all of its caches, in one folder."""

    def __init__(self, folder: Path, tool: Tool, model: Model) -> None:
        self.folder, self.tool, self.model = folder / "project", tool, model
        self.log = folder / "log"
        self.batched = False
        self.once_right: set[str] = set()
        self.verdicts: list[str] = []

    def start(self, rows: list[dict], batched: bool) -> None:
        """Begin again from a project that has never run."""
        shutil.rmtree(self.folder, ignore_errors=True)
        (self.folder / "rows").mkdir(parents=True)
        for name in (self.tool.script, "plain_loop.py", "helpers.py", "model.py", "style.txt"):
            shutil.copy(JOBS / name, self.folder)
        self.batched, self.once_right, self.verdicts = batched, set(), []
        self.write_input(rows)

    def start_after_a_run(self, rows: list[dict], batched: bool) -> None:
        """Begin again from a finished first run, which is made once and then restored."""
        copy = self.folder.with_name("after-batches" if batched else "after-rows")
        self.start(rows, batched)
        if not copy.exists():
            paid = self.run()
            assert (paid, self.verdicts) == (len(rows), ["right"]), (self.tool, paid)
            shutil.copytree(self.folder, copy, symlinks=True)
        shutil.rmtree(self.folder)
        shutil.copytree(copy, self.folder, symlinks=True)
        self.once_right = set(self._plain_loop())

    def write_input(self, rows: list[dict]) -> None:
        write_jsonl(self.folder / "input.jsonl", rows)

    def edit(self, old: str, new: str) -> None:
        """Replace text in the tool's script, the plain loop, the helper and the prompt's file."""
        names = (self.tool.script, "plain_loop.py", "helpers.py", "style.txt")
        paths = [self.folder / name for name in names if old in (self.folder / name).read_text()]
        assert paths, f"No file of {self.tool.script} has {old!r}."
        for path in paths:
            path.write_text(path.read_text().replace(old, new))

    def run(self) -> int:
        """Run the job to its end, judge its rows, and return the calls that it paid for."""
        self.model.reset()
        with self._job() as job:
            if job.wait():
                raise RuntimeError(f"{self.tool.script} failed:\n{self.log.read_text()[-3000:]}")
        self.verdicts.append(self._judge())
        return self.model.paid

    def interrupt(self, calls: int, kill: bool, pause: float = 0) -> None:
        """Run until `calls` are answered. The next one is refused, or the job is killed."""
        with self._job() as job:
            self.model.reset(calls, lambda: _kill(job) if kill else None, pause)
            job.wait()
        assert self.model.paid == calls, self.log.read_text()[-3000:]

    def _judge(self) -> str:
        """Right if the rows equal the plain loop's in any order, stale if they once did."""
        texts = [path.read_text() for path in (self.folder / "rows").glob("*.jsonl")]
        rows = _comparable([line for text in texts for line in text.splitlines()])
        expected = self._plain_loop()
        self.once_right.update(expected)
        if rows == expected:
            return "right"
        return "stale" if rows and self.once_right.issuperset(rows) else "wrong"

    def _plain_loop(self) -> list[str]:
        command = [sys.executable, "-B", "plain_loop.py"]
        return _comparable(
            subprocess.check_output(command, cwd=self.folder, text=True).splitlines()
        )

    @contextmanager
    def _job(self) -> Iterator[subprocess.Popen]:
        home = self.folder / ".home"
        home.mkdir(exist_ok=True)
        environment = {
            **os.environ,
            **servers.isolated_environment(home / "prefect"),
            **peers.NO_TELEMETRY,
            "HOME": str(home),
            "HF_HOME": str(home / "hf"),
            "COCOINDEX_DB": str(home / "cocoindex"),
            "MODEL_URL": f"http://127.0.0.1:{self.model.server_port}/v1",
            "no_proxy": "127.0.0.1",
        }
        command = [self.tool.python, self.tool.script, *self.tool.arguments]
        if self.batched:
            command.append("batched")
        with (
            self.log.open("w") as log,
            servers.process(
                command, cwd=self.folder, env=environment, stdout=log, stderr=log
            ) as job,
        ):
            yield job


def _comparable(lines: list[str]) -> list[str]:
    """Rows as sorted text, with only the input's columns and the answer."""
    columns = ("id", "text", "topic", "answer")
    return sorted(json.dumps([row.get(name) for name in columns]) for row in map(json.loads, lines))


def _kill(job: subprocess.Popen) -> None:
    """SIGKILL for the job and its workers."""
    with suppress(psutil.NoSuchProcess):
        root = psutil.Process(job.pid)
        for process in (*root.children(recursive=True), root):
            with suppress(psutil.NoSuchProcess):
                process.kill()
