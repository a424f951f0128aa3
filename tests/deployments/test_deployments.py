"""Serving and deploying, against a real server, runner and worker."""

import shutil
import sys
from pathlib import Path

import pytest
import servers
from jobs import run, script
from operating import COMMAND, PREFECT, Api, Project
from prefect.settings import PREFECT_API_URL, temporary_settings
from prefect.workers.process import ProcessWorker

from prefect_chunks import ChunksError, map_chunks
from prefect_chunks.cli import main

REPOSITORY = Path(__file__).parents[2]
STEPS = """
from llm import ask
from prefect_chunks import map_chunks, step

def tidy(row):
    return {"question": row["question"].strip()}

def sign(row):
    return {"answer": row["answer"] + " Yes."}

steps = [tidy, step(ask), sign]
"""


@pytest.fixture
def api(prefect_server):
    return Api(prefect_server)


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


@pytest.mark.slow
def test_scheduled_runs_do_only_new_input_and_skip_while_one_is_working(api, project):
    job = ["questions", "llm:ask", "answers", "--workers", 0]

    def reports():
        runs = api.runs("often", "Completed")
        return [report["data"] for run in runs for report in api.artifacts(run["id"], "markdown")]

    with project.start(COMMAND, "serve", *job, "--name", "often", "--interval", 10):
        with project.calls_will("hold", 10):
            (skipped, *_) = api.wait(lambda: api.runs("often", "Skipped"), "a skipped run")
        api.wait(lambda: any("Nothing changed" in text for text in reports()), "an idle run")
        assert project.calls() == list(range(20))
        project.add(5)
        api.wait(lambda: any("Published version 2" in text for text in reports()), "version 2")
    assert project.calls() == list(range(25))
    assert project.is_answered()
    assert not api.runs("often", "Failed")
    assert not api.artifacts(skipped["id"], "markdown")


@pytest.mark.slow
def test_a_script_serves_its_own_function_without_a_main_guard(api, project):
    shutil.copy(REPOSITORY / "examples/serve.py", project.folder)
    with project.start(sys.executable, "serve.py"):
        assert api.ended(api.start("shout"))["name"] == "Completed"
    assert api.deployment("shout")["entrypoint"] == "prefect_chunks.map_chunks"
    assert project.is_answered()


@pytest.mark.slow
@pytest.mark.parametrize("given", ["as an import string", "as the list"])
def test_editing_the_last_of_a_deployments_steps_reruns_only_that_one(api, project, given):
    name, script = f"steps {given}", project.folder / "pipeline.py"
    code = STEPS
    command = [COMMAND, "serve", "questions", "pipeline:steps", "answers", "--workers", 0]
    command += ["--chunk-size", 20, "--name", name]
    if given == "as the list":
        job = (
            'dict(source="questions", transform=steps, output="answers", workers=1, chunk_size=20)'
        )
        code += f"map_chunks.serve({name!r}, parameters={job})"
        command = [sys.executable, script]
    script.write_text(code)
    with project.start(*command):
        first = api.start(name)
        assert api.ended(first)["name"] == "Completed"
        assert project.is_answered(suffix=" Yes.")
        script.write_text(code.replace(" Yes.", " Perhaps."))
        second = api.start(name)
        assert api.ended(second)["name"] == "Completed"
    assert project.is_answered(suffix=" Perhaps.")
    assert project.calls() == list(range(20))
    assert api.report(first).column("Calls made") == ["20", "20", "20"]
    assert api.report(second).column("Calls made") == ["0", "0", "20"]
    (change,) = api.report(second).changes
    assert change.startswith("sign: ")
    api.wait(lambda: {"tidy chunk 0", "ask chunk 0"} <= set(api.tasks(second, "Cached")), "tasks")
    api.wait(lambda: "sign chunk 0" in api.tasks(second, "Completed"), "the last step's task")


@pytest.mark.slow
def test_a_deployment_writes_to_s3_with_only_a_blocks_keys(api, project, bucket, s3_server):
    aws = pytest.importorskip("prefect_aws")
    aws.AwsCredentials(
        aws_access_key_id=servers.KEY,
        aws_secret_access_key=servers.SECRET,
        aws_client_parameters={"endpoint_url": s3_server},
    ).save("deployed", overwrite=True)
    job = ["questions", "llm:ask", f"{bucket}/answers", "--credentials", "aws-credentials/deployed"]
    # Without the block, a run has no keys and reaches no server.
    nothing = {"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": ""}
    nothing["AWS_ENDPOINT_URL"] = f"http://127.0.0.1:{servers.free_port()}"
    with project.start(COMMAND, "serve", *job, "--workers", 1, "--name", "to-s3", **nothing):
        run = api.start("to-s3")
        assert api.ended(run)["name"] == "Completed"
    assert project.is_answered(f"{bucket}/answers")
    assert api.report(run).has_unbroken(f"Output: {bucket}/answers")
    seen = api.deployment("to-s3"), api.ask(f"/flow_runs/{run}"), api.report(run).text
    assert servers.SECRET not in str(seen)


@pytest.mark.slow
def test_a_process_pool_runs_both_deployments_of_the_shipped_file(api, project):
    shutil.copy(REPOSITORY / "deployments/prefect.yaml", project.folder)
    # `prefect work-pool create` would have the server fetch a list of pool types from the internet.
    template = ProcessWorker.get_default_base_job_template()
    api.ask("/work_pools/", {"name": "chunks", "type": "process", "base_job_template": template})
    project.run(*PREFECT, "--no-prompt", "deploy", "--all")
    assert [s["schedule"]["cron"] for s in api.deployment("nightly")["schedules"]] == ["0 2 * * *"]
    assert not api.deployment("backfill")["schedules"]
    form = api.deployment("backfill")["parameter_openapi_schema"]["properties"]
    assert form["limit"]["type"] == "integer"

    worker = [*PREFECT, "worker", "start", "--pool", "chunks"]
    with project.start(*worker, PROJECT_DIRECTORY=str(project.folder)):
        assert api.ended(api.start("nightly"))["name"] == "Completed"
        assert project.calls() == list(range(20))
        backfill = api.start("backfill", limit=None, keep_checkpoints=True)  # Not in the form.
        assert api.ended(backfill)["name"] == "Completed"
        assert project.calls() == sorted(2 * list(range(20)))
        assert any((project.folder / "answers/_checkpoints").iterdir())
        refused = api.ended(api.start("nightly", storage_options={"secret": "written-in-clear"}))
    assert project.is_answered()
    assert refused["name"] == "Failed"
    assert "credentials='aws-credentials/NAME'" in refused["message"]


@pytest.mark.slow
def test_a_published_version_starts_a_downstream_flow(api, project):
    def logged():
        wanted = {"logs": {"text": {"query": '"Version 1 has 20 rows."'}}}
        return any(
            log["message"] == "Version 1 has 20 rows." for log in api.ask("/logs/filter", wanted)
        )

    shutil.copy(REPOSITORY / "examples/downstream.py", project.folder)
    with project.start(sys.executable, "downstream.py"):
        api.wait(lambda: api.ask("/automations/filter", {}), "the automation")
        for _ in range(2):  # The second run publishes nothing.
            project.run(COMMAND, "run", "questions", "llm:ask", "answers", "--workers", 0)
        api.wait(logged, "the downstream flow")
    resource = {"labels": {"prefect.resource.name": str(project.folder / "answers")}}
    assert api.ask("/events/filter", {"filter": {"resource": resource}})["total"] == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["none", "out", "--cron", "nightly"], 'Invalid cron string: "nightly"'),
        (["none", "out", "--interval", "0"], "above 0 seconds"),
        (["absent.py:ask", "out"], "Cannot load the transform"),
        (["none", "out", "--storage-options", "secret=abc"], "holds a secret"),
        (["none", "out"], "No Prefect server answers"),
    ],
)
def test_serve_explains_a_mistake_in_one_line(arguments, message, capsys):
    with temporary_settings({PREFECT_API_URL: f"http://127.0.0.1:{servers.free_port()}/api"}):
        assert main(["serve", "questions", *arguments]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_a_deployment_stores_paths_and_functions_as_text():
    parameters = {"source": [Path("a"), "b"], "transform": shutil.copy, "output": Path("out")}
    stored = map_chunks.to_deployment("text", parameters=parameters).parameters
    assert stored == {"source": ["a", "b"], "transform": "shutil:copy", "output": "out"}


@pytest.mark.parametrize(
    ("parameters", "advice"),
    [
        ({"source": [{"a": 1}]}, "Save the rows first"),
        ({"transform": lambda row: row}, "give it a name"),
        ({"transform": [shutil.copy, shutil.move]}, "name may hold a list of steps"),
        ({"fn_kwargs": {"client": object()}}, r"fn_kwargs\['client'\] is a object"),
        ({"worker": 2}, "not parameters of map_chunks"),
        ({"rate_limit": "fast"}, "600/minute"),
    ],
)
def test_parameters_that_no_run_could_use_are_refused_when_deploying(parameters, advice):
    with pytest.raises(ChunksError, match=advice):
        map_chunks.to_deployment("wrong", parameters=parameters)


def test_the_form_has_the_everyday_fields_first_and_describes_every_field():
    form = map_chunks.with_options(retries=1).to_deployment("form")._parameter_openapi_schema
    fields = form.properties
    in_order = sorted(fields, key=lambda name: fields[name]["position"])
    assert in_order[:3] == form.required == ["source", "transform", "output"]
    assert in_order[3:5] == ["limit", "fn_kwargs"]
    assert in_order.index("max_errors") < in_order.index("force") < in_order.index("batched")
    assert "keep_checkpoints" not in fields
    assert [name for name in fields if "type" not in fields[name]] == ["source"]
    assert all(field["description"] for field in fields.values())


@pytest.mark.parametrize(
    ("statement", "name"),
    [
        ("config.MODEL = 'big'", "MODEL"),
        ("decimal.getcontext().prec = 3", "prec of decimal"),
        ("config.get()['size'] = 2", "get()"),
        ("config.get(); config.MODEL = 'big'", "there MODEL"),
    ],
)
def test_a_script_is_not_served_if_its_runs_would_lack_what_it_has_set(tmp_path, statement, name):
    config = "import functools\nMODEL = 'small'\n@functools.cache\ndef get(): return {'size': 1}"
    script(tmp_path / "config.py", config)
    code = """
        import decimal, time, config
        from prefect_chunks import map_chunks
        STARTED = time.time()
        def ask(row):
            return config.get() | {"at": STARTED, "model": config.MODEL, "n": decimal.Decimal(1) / 3}
        if __name__ == "__main__":
            STATEMENT
            map_chunks.serve("ask", parameters={"source": "in", "transform": ask, "output": "out"})
        """
    done = run(
        script(tmp_path / "serve.py", code.replace("STATEMENT", statement)),
        check=False,
        cwd=tmp_path,
        timeout=120,
    )
    assert f"{name} of ask is not what it is in this script. Nothing was served." in done.stderr
