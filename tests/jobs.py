"""Small pieces from which the tests build jobs, and a count of calls that works across processes."""

import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

from prefect_chunks.storage.folder import open_folder, open_parent


def note(log, value):
    """Append a value to a log file, from any thread or process."""
    with open(log, "a") as file:
        file.write(json.dumps(value) + "\n")


def noted(log):
    return (
        [json.loads(line) for line in Path(log).read_text().splitlines()]
        if os.path.exists(log)
        else []
    )


def drain(log):
    """The values noted since the last drain, sorted."""
    values = sorted(noted(log))
    Path(log).unlink(missing_ok=True)
    return values


def squarer(log):
    """A row function that notes each call, and fails for `n` while the file `<log>.fail<n>` exists."""
    log = str(log)

    def square(row):
        if os.path.exists(f"{log}.fail{row['n']}"):
            raise ValueError(f"cannot square {row['n']}")
        note(log, row["n"])
        return {"square": row["n"] ** 2}

    return square


def failing(log, *numbers):
    """Make a `squarer` fail for exactly these numbers."""
    log = Path(log)
    for flag in log.parent.glob(f"{log.name}.fail*"):
        flag.unlink()
    for number in numbers:
        Path(f"{log}.fail{number}").touch()


def numbered(numbers):
    return [{"n": n} for n in numbers]


def squared(numbers):
    return [{"n": n, "square": n**2} for n in numbers]


def write_jsonl(url, rows):
    folder, name = open_parent(url)
    folder.write(name, [json.dumps(row).encode() + b"\n" for row in rows])
    return str(url)


def files(url):
    return sorted(open_folder(url).list())


def checkpoints(url):
    return [name for name in files(url) if name.startswith("_checkpoints/")]


def script(path, code):
    """Write a script, and return the command that runs it."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(textwrap.dedent(code))
    return [sys.executable, "-B", str(path)]


def environment(**extra):
    """For a child process that imports these helpers."""
    return {**os.environ, "PYTHONPATH": str(Path(__file__).parent), **extra}


def run(command, check=True, **options):
    options.setdefault("env", environment())
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert not (check and done.returncode), done.stdout + done.stderr
    return done


def task_states(flow_run_id, count):
    """By name, the final states of a flow run's tasks, once the server has recorded `count`."""
    import servers
    from prefect.client.orchestration import get_client
    from prefect.client.schemas.filters import FlowRunFilter

    def recorded():
        with get_client(sync_client=True) as client:
            tasks = client.read_task_runs(flow_run_filter=FlowRunFilter(id={"any_": [flow_run_id]}))
        final = {
            task.name: task.state.name for task in tasks if task.state and task.state.is_final()
        }
        return final if len(final) >= count else None

    return servers.wait_until(recorded, 120, f"{count} task runs")
