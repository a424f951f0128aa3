"""Any history of edits, failures, kills and reruns of a pipeline, checked against a plain loop.

The job has three steps: `fan` makes several rows of one, `ask` draws a sample for each from a
prompt file and an environment variable, and `group` works on whole batches.
"""

import os
import sys
import tempfile
import uuid
from collections import Counter
from contextlib import chdir, suppress
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import HealthCheck, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test
from jobs import drain, failing, script, write_jsonl
from victims import victims

from prefect_chunks import accept, load, map_direct
from prefect_chunks.storage.errors import RunFailedError

PIPELINE = """
    import os, uuid
    from jobs import note
    from prefect_chunks import step

    LOG = {log!r}

    def fan(row):
        note(LOG, ["fan", row["n"]])
        return [{{"m": row["n"] + copy}} for copy in range(row["n"] % 3)]

    def answer(m):
        if os.path.exists(f"{{LOG}}.fail{{m}}"):
            raise ValueError("asked to fail")
        note(LOG, ["ask", m])
        with open("prompt.txt") as file:
            return f"{code} {{file.read()}} {{os.environ['TONE']}} {{m}} {{uuid.uuid4().hex}}"

    def ask_row(row):
        return {{"reply": answer(row["m"])}}

    def group(batch):
        note(LOG, ["group", batch["m"]])
        return {{"total": [sum(batch["m"])] * len(batch["m"])}}

    steps = [fan, step(ask_row, name="ask"), step(group, batched=True, batch_size={size})]
"""


def job(folder, tone, chunk_size):
    options = {"chunk_size": chunk_size, "workers": 0, "keep_versions": 1, "force": True}
    with chdir(folder), mock.patch.dict(os.environ, TONE=tone):
        return map_direct("*.jsonl", "pipeline.py:steps", f"{folder}/out", **options)


ROWS = st.lists(st.integers(0, 7), max_size=6)
SIZES = st.sampled_from([None, 1, 3, 50])


def machine(run_victim, root):
    class Machine(RuleBasedStateMachine):
        """`held` is what must be stored, by step, version and key. `unsure` may be, after a kill."""

        @initialize(rows=ROWS)
        def start(self, rows):
            self.folder = tempfile.mkdtemp(dir=root)
            self.log = f"{tempfile.mkdtemp(dir=root)}/log"
            self.files, self.unread = {}, {}
            self.code, self.prompt, self.tone, self.size = "v1", "p1", "t1", 2
            self.held, self.unsure = Counter(), Counter()
            self.accepted = {}
            """By version of `ask`, the versions whose replies it may give."""
            self.write("b", rows)
            self.save()

        def write(self, name, rows):
            self.files[name] = rows
            write_jsonl(f"{self.folder}/{name}.jsonl", [{"n": n, **self.unread} for n in rows])

        def save(self):
            Path(self.folder, "prompt.txt").write_text(self.prompt)
            text = PIPELINE.format(log=self.log, code=self.code, size=self.size)
            script(f"{self.folder}/pipeline.py", text)

        @property
        def version(self):
            return f"{self.code} {self.prompt} {self.tone}"

        def key(self, step, value):
            versions = {"fan": None, "ask": self.version, "group": self.size}
            return step, versions[step], tuple(value) if step == "group" else value

        def loop(self):
            """The rows without their replies, and the calls that make them."""
            rows, calls = [], Counter()
            for name in sorted(self.files):
                numbers = self.files[name]
                own = [
                    {"n": n, **self.unread, "m": n + copy} for n in numbers for copy in range(n % 3)
                ]
                calls.update(self.key("fan", n) for n in numbers)
                calls.update(self.key("ask", row["m"]) for row in own)
                for start in range(0, len(own), self.size):
                    batch = [row["m"] for row in own[start : start + self.size]]
                    calls[self.key("group", batch)] += 1
                    rows += [{**row, "total": sum(batch)} for row in own[start : start + self.size]]
            return rows, calls

        def paid(self):
            return Counter(self.key(*call) for call in drain(self.log))

        @rule(name=st.sampled_from("abc"), rows=ROWS, at=st.integers(0, 6), cut=st.integers(0, 2))
        def edit(self, name, rows, at, cut):
            old = self.files.get(name, [])
            self.write(name, old[:at] + rows + old[at + cut :])

        @rule()
        def reverse(self):
            self.write("b", self.files["b"][::-1])

        @rule(value=st.integers(0, 2))
        def set_a_column_that_no_step_reads(self, value):
            self.unread = {"unread": value}
            for name, rows in self.files.items():
                self.write(name, rows)

        @rule(what=st.sampled_from(["code", "prompt", "tone"]), number=st.integers(1, 3))
        def change_or_go_back(self, what, number):
            setattr(self, what, f"{getattr(self, what)[0]}{number}")
            self.save()

        @rule(size=st.integers(2, 4))
        def regroup_the_batches(self, size):
            self.size = size
            self.save()

        @rule(what=st.sampled_from(["code", "prompt", "tone"]), chunk_size=SIZES)
        def edit_and_accept(self, what, chunk_size):
            self.write("c", [*self.files.get("c", []), 1])  # So that there is a reply to accept.
            self.run(chunk_size)
            before = self.version
            setattr(self, what, f"{getattr(self, what)[0]}{uuid.uuid4().hex[:6]}")
            self.save()
            accept(f"{self.folder}/out", "ask")
            self.accepted[self.version] = {before, *self.accepted.get(before, ())}
            for counts in (self.held, self.unsure):
                old = [key for key in counts if key[:2] == ("ask", before)]
                counts.update({self.key("ask", key[2]): counts[key] for key in old})
            self.run(chunk_size)

        @rule(chunk_size=SIZES, bad=st.integers(0, 8))
        def fail(self, chunk_size, bad):
            failing(self.log, bad)
            with suppress(RunFailedError):
                job(self.folder, self.tone, chunk_size)
            paid = self.paid()
            assert paid <= self.loop()[1] - self.held
            self.held += paid
            failing(self.log)

        @rule(chunk_size=SIZES, at_write=st.integers(0, 30))
        def crash(self, chunk_size, at_write):
            run_victim([self.folder, self.tone, chunk_size], at_write=at_write)
            paid = self.paid()
            assert paid <= self.loop()[1] - self.held
            self.unsure += paid

        @rule(chunk_size=SIZES)
        def run(self, chunk_size):
            result = job(self.folder, self.tone, chunk_size)
            rows, (expected, wanted) = load(f"{self.folder}/out").to_list(), self.loop()
            replies = [row.pop("reply").rsplit(" ", 2) for row in rows]
            assert rows == expected
            assert [int(m) for _, m, _ in replies] == [row["m"] for row in rows]
            assert {reply[0] for reply in replies} <= {
                self.version,
                *self.accepted.get(self.version, ()),
            }
            assert len({reply[2] for reply in replies}) == len(rows)
            paid = self.paid()
            assert wanted - self.held - self.unsure <= paid <= wanted - self.held
            by_step = Counter(key[0] for key in paid.elements())
            assert {name: counts.calls for name, counts in result.steps.items()} == {
                name: by_step[name] for name in ("fan", "ask", "group")
            }
            self.held |= wanted

        def teardown(self):
            if hasattr(self, "folder"):
                self.run(None)

    return Machine


@pytest.mark.timeout(900)
@pytest.mark.parametrize("examples", [12, pytest.param(100, marks=pytest.mark.slow)])
def test_any_history_gives_the_rows_and_the_calls_of_a_plain_loop(tmp_path, examples, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path[:])
    chosen = settings(
        max_examples=examples,
        stateful_step_count=12,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    with victims("test_machine:job") as run_victim:
        run_state_machine_as_test(seed(examples)(machine(run_victim, tmp_path)), settings=chosen)
