"""A user's script that passes secrets in every way, for test_secrets.py to search for afterwards.

Arguments: the secrets as JSON, and a bucket. How each scenario ended goes to endings.json.
"""

import json
import os
import sys
import threading
import traceback
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import servers
from operating import QUICK_POLLS, Api
from prefect import flow, task
from prefect.blocks.system import Secret
from prefect_aws import AwsCredentials, MinIOCredentials

from prefect_chunks import map_chunks

SECRETS, BUCKET = json.loads(sys.argv[1]), sys.argv[2]
KEYS = {"key": servers.KEY, "secret": servers.SECRET}
ARGUMENT = {"api_key": SECRETS["argument"]}
ENDPOINT = os.environ["AWS_ENDPOINT_URL"]
REFUSE = """
def refuse(row, **secrets):
    if row["id"] % 2:
        raise PermissionError(f"refused the key {next(iter(secrets.values()))}")
    return {}
"""
endings = {}


def accept(row, api_key):
    return {"accepted": len(api_key)}


def run(name, transform=accept, source="questions", output=None, flow=map_chunks, **options):
    options = {"fn_kwargs": ARGUMENT, "storage_options": KEYS, "workers": 0} | options
    try:
        result = flow(source, transform, output or f"{BUCKET}/{name}", chunk_size=10, **options)
        print(result)
        endings[name] = f"{len(result.load())} rows"
    except Exception:
        endings[name] = traceback.format_exc()


def arguments():
    run("plain", workers=1)
    run("with_options", flow=map_chunks.with_options(name="renamed", persist_result=True))
    flow(lambda: run("subflow"), name="parent")()
    run("failing", "refuse:refuse", workers=1)
    run("set_aside", "refuse:refuse", max_errors=10)
    Path("broken.py").write_text(
        "import json, sys\nraise OSError('refused the key ' + json.loads(sys.argv[1])['argument'])"
    )
    run("failing_import", "broken:ask")
    run("in_memory", source=[{"text": SECRETS["row"]}], output="private")
    wrong = {"key": servers.KEY, "secret": SECRETS["wrong_key"]}
    run("refusing_store", output="s3://absent/out", storage_options=wrong)
    run("keys_as_credentials", credentials=wrong)


def urls():
    class Files(SimpleHTTPRequestHandler):
        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Files) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        site = f"http://me:{SECRETS['password']}@127.0.0.1:{server.server_port}/questions"
        for name, file in [("signed_url", "0.jsonl"), ("missing_url", "absent.jsonl")]:
            source = f"{site}/{file}?sig={SECRETS['signature']}"
            run(name, source=source, output=name, storage_options={})
        server.shutdown()


def blocks():
    client = {"aws_client_parameters": {"endpoint_url": ENDPOINT}}
    AwsCredentials(
        aws_access_key_id=servers.KEY, aws_secret_access_key=servers.SECRET, **client
    ).save("aws")
    MinIOCredentials(
        minio_root_user=servers.KEY, minio_root_password=servers.SECRET, **client
    ).save("minio")
    Secret(value=json.dumps(KEYS)).save("keys")
    Secret(value=SECRETS["block"]).save("word")
    run("aws_block", storage_options={}, credentials="aws-credentials/aws")
    run("minio_block", storage_options={}, credentials="minio")
    run("secret_block", storage_options={}, credentials="secret/keys")
    run("absent_block", storage_options={}, credentials="secret/absent")
    run("secret_argument", "refuse:refuse", fn_kwargs={"word": Secret.load("word")}, workers=1)


def deployment():
    Path("serve.py").write_text(
        f"""
from prefect.blocks.system import Secret
from prefect_chunks import map_chunks
job = dict(source="questions", transform="refuse:refuse", output="{BUCKET}/served", workers=0)
map_chunks.serve(
    "served", parameters=dict(job, credentials="aws", fn_kwargs=dict(word=Secret.load("word")))
)
"""
    )
    api = Api(os.environ["PREFECT_API_URL"])
    with servers.process([sys.executable, "serve.py"], env=os.environ | QUICK_POLLS):
        endings["served"] = api.ended(api.start("served"))["message"]


Path("refuse.py").write_text(REFUSE)
for scenarios in (arguments, urls, blocks, deployment):
    scenarios()
flow(lambda: task(lambda: None, task_run_name="the end")(), name="last")()
Path("endings.json").write_text(json.dumps(endings))
