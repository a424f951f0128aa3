"""Any history of edits, failures, kills, code changes and reruns, checked against a plain loop."""

import os
import tempfile
import uuid
from collections import Counter

import pytest
from hypothesis import HealthCheck, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test
from jobs import drain, failing, note, numbered, write_jsonl
from victims import victims

from prefect_chunks import load, map_direct
from prefect_chunks.storage.errors import RunFailedError


def expand(n, factor):
    return [{"value": n * factor + copy} for copy in range(n % 3)]


def job(folder, factor, chunk_size):
    def transform(row):
        if os.path.exists(f"{folder}/log.fail{row['n']}"):
            raise ValueError("asked to fail")
        note(f"{folder}/log", row["n"])
        call = uuid.uuid4().hex
        return [{**added, "call": call} for added in expand(row["n"], factor)]

    options = {"chunk_size": chunk_size, "workers": 0, "keep_versions": 1, "force": True}
    return map_direct(f"{folder}/*.jsonl", transform, f"{folder}/out", **options)


ROWS = st.lists(st.integers(0, 7), max_size=6)
SIZES = st.sampled_from([None, 1, 3, 50])


def machine(run_victim, root):
    class Machine(RuleBasedStateMachine):
        """`held` is what must be stored, by code and row. `unsure` may be too, after a kill."""

        @initialize(rows=ROWS)
        def start(self, rows):
            self.folder = tempfile.mkdtemp(dir=root)
            self.log, self.files, self.factor = f"{self.folder}/log", {}, 10
            self.held, self.unsure = Counter(), Counter()
            self.write("b", rows)

        def write(self, name, rows):
            self.files[name] = rows
            write_jsonl(f"{self.folder}/{name}.jsonl", numbered(rows))

        @property
        def numbers(self):
            return [n for name in sorted(self.files) for n in self.files[name]]

        def paid(self):
            return Counter((self.factor, n) for n in drain(self.log))

        @rule(name=st.sampled_from("abc"), rows=ROWS, at=st.integers(0, 6), cut=st.integers(0, 2))
        def edit(self, name, rows, at, cut):
            old = self.files.get(name, [])
            self.write(name, old[:at] + rows + old[at + cut :])

        @rule()
        def reverse(self):
            self.write("b", self.files["b"][::-1])

        @rule(factor=st.sampled_from([10, 20]))
        def change_the_code(self, factor):
            self.factor = factor

        @rule(chunk_size=SIZES, bad=st.integers(0, 7))
        def fail(self, chunk_size, bad):
            failing(self.log, bad)
            try:
                self.run(chunk_size)
            except RunFailedError:
                paid, wanted = self.paid(), Counter((self.factor, n) for n in self.numbers)
                assert paid <= wanted - self.held
                self.held += paid
            failing(self.log)

        @rule(chunk_size=SIZES, at_write=st.integers(0, 12))
        def crash(self, chunk_size, at_write):
            run_victim([self.folder, self.factor, chunk_size], at_write=at_write)
            wanted = Counter((self.factor, n) for n in self.numbers)
            paid = self.paid()
            assert paid <= wanted - self.held
            # It may or may not have saved its calls, or have published and pruned all others.
            self.unsure += paid + (self.held - wanted)
            self.held &= wanted

        @rule(chunk_size=SIZES)
        def run(self, chunk_size):
            result = job(self.folder, self.factor, chunk_size)
            rows = load(f"{self.folder}/out").to_list()
            calls = [row.pop("call") for row in rows]
            assert rows == [
                {"n": n, **added} for n in self.numbers for added in expand(n, self.factor)
            ]
            assert len(set(calls)) == sum(n % 3 > 0 for n in self.numbers)
            paid, wanted = self.paid(), Counter((self.factor, n) for n in self.numbers)
            assert wanted - self.held - self.unsure <= paid <= wanted - self.held
            assert result.calls == paid.total()
            if result.published:
                self.held, self.unsure = wanted, Counter()
            else:
                self.held |= wanted

        def teardown(self):
            if hasattr(self, "folder"):
                self.run(None)

    return Machine


@pytest.mark.timeout(900)
@pytest.mark.parametrize("examples", [5, pytest.param(40, marks=pytest.mark.slow)])
def test_any_history_gives_the_rows_and_the_calls_of_a_plain_loop(tmp_path, examples):
    chosen = settings(
        max_examples=examples,
        stateful_step_count=10,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    with victims("test_machine:job") as run_victim:
        run_state_machine_as_test(seed(examples)(machine(run_victim, tmp_path)), settings=chosen)
