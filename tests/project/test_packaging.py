"""The package as users get it."""

import os
import re
import shutil
import sys
import sysconfig
from pathlib import Path

import pytest
from jobs import numbered, run, script, squared, write_jsonl

from prefect_chunks import load

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[2]
UV = shutil.which("uv", path=f"{ROOT}/.tools/bin{os.pathsep}{os.environ['PATH']}")


@pytest.mark.usefixtures("prefect_server")
@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_an_installed_package_runs_beside_the_users_own_flows_and_tasks(tmp_path, origin):
    requirement = f"prefect-chunks @ git+file://{ROOT}"
    if origin == "wheel":
        run(["git", "clone", ROOT, tmp_path / "clone"])
        run([UV, "build", "--wheel", "--out-dir", tmp_path, tmp_path / "clone"], cwd=tmp_path)
        (requirement,) = tmp_path.glob("*.whl")
    venv, project = tmp_path / "venv", tmp_path / "project"
    run([UV, "venv", "--python", sys.executable, venv], cwd=tmp_path)
    run([UV, "pip", "install", "--no-deps", "--python", venv, requirement], cwd=tmp_path)
    (packages,) = venv.glob("lib/*/site-packages")
    assert {p.name.partition("-")[0] for p in packages.glob("[!_]*")} == {"prefect_chunks"}
    assert list(packages.glob("*.dist-info/licenses/LICENSE"))
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))

    script(project / "tasks/maths.py", "def times(a, b): return a * b")
    script(
        project / "flows/jobs.py",
        "from tasks.maths import times\ndef square(r): return {'square': times(r['n'], r['n'])}",
    )
    write_jsonl(project / "in.jsonl", numbered(range(5)))
    run([venv / "bin/prefect-chunks", "run", "in.jsonl", "flows.jobs:square", "out"], cwd=project)
    assert load(project / "out").to_list() == squared(range(5))


def test_the_demo_needs_no_server_is_quiet_and_calls_only_the_step_that_changed(tmp_path):
    def demo(home):
        environment = {
            k: v
            for k, v in os.environ.items()
            if k not in ("PREFECT_API_URL", "PREFECT_PROFILES_PATH")
        }
        environment["PREFECT_HOME"] = str(tmp_path / home)
        return run([sys.executable, ROOT / "examples/demo.py"], cwd=tmp_path, env=environment)

    first, second = demo("first"), demo("second")
    assert load(tmp_path / "demo-output").shuffle(seed=0)[0]["signature"] in first.stdout
    assert "decode(self, s, _w=WHITESPACE.match)" in load(tmp_path / "demo-output")["signature"][:]
    made = [
        re.findall(r"^  (\w+) +([\d,]+) calls made", done.stdout, re.M) for done in (first, second)
    ]
    called = [[name for name, calls in found if calls != "0"] for found in made]
    assert called == [["functions", "branches", "summary", "summary"], ["summary", "summary"]]
    assert "map_direct" in first.stderr
    said = (first.stderr + second.stderr).splitlines()
    others = [line for line in said if "| INFO " not in line and not line.startswith("See ")]
    assert ["summary: About to repeat" in line for line in others] == [True] * 3
