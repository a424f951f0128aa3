"""Start a flow whenever a new version of answers/ is published: python downstream.py"""

from pathlib import Path

from prefect import flow
from prefect.events import DeploymentEventTrigger

from prefect_chunks import load


@flow(log_prints=True)
def count_rows(output: str, version: int) -> None:
    print(f"Version {version} has {len(load(output, version))} rows.")


if __name__ == "__main__":
    published = DeploymentEventTrigger(
        expect={"prefect-chunks.version.published"},
        match={"prefect.resource.name": str(Path("answers").absolute())},
        parameters={
            "output": "{{ event.payload.output }}",
            "version": "{{ event.payload.version }}",
        },
    )
    count_rows.serve("after-answers", triggers=[published])
