"""Real processes that run a job and are killed: at a chosen write, or after a chosen time.

Importing the libraries takes longer than a small job, so one parent imports it and forks each victim.
"""

import json
import os
import signal
import subprocess
import sys
import threading
import traceback
from contextlib import contextmanager

import servers


@contextmanager
def victims(function):
    """Yields `run(arguments, at_write=None, after=None)`, which says whether the kill came in time.

    `function`, as `module:name`, is called with the arguments in a new process each time.
    """
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(sys.path),
        "PREFECT_LOGGING_LEVEL": "ERROR",
    }
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with servers.process([sys.executable, __file__, function], env=environment, **pipes) as parent:

        def run(arguments, at_write=None, after=None):
            print(json.dumps([arguments, at_write, after]), file=parent.stdin, flush=True)
            code = int(parent.stdout.readline())
            assert code in (0, -signal.SIGKILL), f"the job ended with {code}"
            return code != 0

        yield run


def _die():
    os.kill(os.getpid(), signal.SIGKILL)


def _die_at_write(count):
    """Die just before the write, link or delete of this number, on disk or on S3."""
    from prefect_chunks.storage.s3 import S3Folder

    numbers = iter(range(1 << 30))

    def counted(real, changes):
        def call(*arguments, **options):
            if changes(*arguments) and next(numbers) >= count:
                _die()
            return real(*arguments, **options)

        return call

    for name in ("replace", "link", "unlink"):
        setattr(os, name, counted(getattr(os, name), lambda path, *_: "/out/" in str(path)))
    S3Folder._call = counted(
        S3Folder._call, lambda _, method, *__: not method.startswith(("list", "head"))
    )


def _serve(target):
    import pkgutil

    import pandas  # noqa: F401
    import s3fs  # noqa: F401

    function = pkgutil.resolve_name(target)
    for line in sys.stdin:
        arguments, at_write, after = json.loads(line)
        if victim := os.fork():
            print(os.waitstatus_to_exitcode(os.waitpid(victim, 0)[1]), flush=True)
            continue
        try:
            if at_write is not None:
                _die_at_write(at_write)
            if after is not None:
                threading.Timer(after, _die).start()
            function(*arguments)
            os._exit(0)
        except BaseException:
            traceback.print_exc()
            os._exit(1)


if __name__ == "__main__":
    _serve(sys.argv[1])
