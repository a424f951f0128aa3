"""The quick judgement of a column by its shapes gives what a look at each cell gives."""

import copy
import math
import random
import re
import struct
from decimal import Decimal

import pyarrow as pa
import pytest

from prefect_chunks.sources.csv.numbers import Evidence, settle, with_columns
from prefect_chunks.sources.csv.shapes import Shapes


def printed_floats(chance, count):
    """Of every size and form. In half of them one of the last digits is changed."""
    for _ in range(count):
        value = chance.choice(
            [
                struct.unpack("d", chance.randbytes(8))[0],
                chance.uniform(-1, 1) * 10.0 ** chance.randint(-8, 18),
                2.0 ** chance.randint(-1074, 1023),
                chance.randrange(2**20) / 2 ** chance.randrange(40),
                math.nextafter(10.0 ** chance.randint(-30, 30), chance.choice([0, math.inf])),
            ]
        )
        form = chance.choice(["", *(f".{chance.randrange(1, 22)}{kind}" for kind in "eEf")])
        if not math.isfinite(value):
            continue
        digits, mark, exponent = re.fullmatch("([^eE]*)([eE]?)(.*)", format(value, form)).groups()
        at = len(digits) - chance.randint(1, 6)
        if chance.random() < 0.5 and at > 1 and digits[at].isdigit():
            digits = (
                f"{digits[:at]}{(int(digits[at]) + chance.choice([1, 9])) % 10}{digits[at + 1 :]}"
            )
        yield digits + mark + exponent


def sure_of(texts):
    cells = pa.array(["0.5", *texts])[1:]
    return Shapes(cells).are_rounded_from(cells.cast(pa.float64()).to_numpy(), 28)


def test_no_number_passes_for_its_float_unless_that_rounds_to_it():
    texts = list(printed_floats(random.Random(0), 40_000))
    passed = [text for text, sure in zip(texts, sure_of(texts), strict=True) if sure]
    assert len(passed) > len(texts) / 3
    for text in passed:
        exact = Decimal(text).normalize()
        assert Decimal(f"{float(text):.{len(exact.as_tuple().digits) - 1}e}") == exact, text


@pytest.mark.parametrize("form", ["", ".18e", ".16E", ".6e", ".17g"])
def test_floats_in_the_usual_forms_seldom_need_printing_again(form):
    chance = random.Random(0)
    values = [0.0, *(chance.gauss(0, 1) * 10.0 ** chance.randint(-9, 9) for _ in range(99))] * 9
    assert sure_of([format(value, form) for value in values]).mean() > 0.97


@pytest.mark.parametrize("length", [1, 2, 3, 5])
def test_a_shape_has_a_one_for_each_digit_but_a_leading_zero(length):
    chance = random.Random(length)
    for _ in range(200):
        texts = ["".join(chance.choices("007-.eé/:", k=chance.randint(0, length))) for _ in "abc"]
        shapes = [re.sub(r"(?<!^)(?<!^-)0|7", "1", text) for text in texts]
        assert Shapes(pa.array(["9", *texts])[1:]).distinct == list(dict.fromkeys(shapes))


@pytest.mark.parametrize(
    ("cell", "kind"),
    [
        (str(2**63 - 1), "int64"),
        (str(-(2**63)), "int64"),
        (str(2**63), "string"),
        (str(-(2**63) - 1), "string"),
        ("12345678901234567890", "string"),
        ("0.123456789012345678901234567891", "string"),
        ("6.369616873214543062e-01", "."),
        ("6.369616873214543063e-01", "string"),
        ("5e-324", "."),
        ("1.7976931348623157e+308", "."),
        ("1.7976931348623159e+308", "string"),
    ],
)
def test_one_cell_at_the_limit_of_a_type_decides_its_column(cell, kind):
    evidence = Evidence({"."})
    evidence.add(pa.array(["1", None, cell, "0"]))
    assert settle([evidence], ".") == [kind]


def test_columns_looked_at_as_one_get_the_evidence_of_each_alone():
    chance = random.Random(0)
    cells = ["7", "1,5", "2.25", "1.234", None, "x", "NaN", "12345678901234567"]
    weights = [[300 * (usual == cell) or 1 for cell in cells] for usual in cells[:5] * 40]
    alone = {at: Evidence(set(".,")) for at in range(len(weights))}
    together = copy.deepcopy(alone)
    for _ in range(12):
        lot = dict(enumerate(pa.array(chance.choices(cells, w, k=2), "string") for w in weights))
        for some in range(0, len(lot), 25):
            together |= with_columns({at: together[at] for at in range(some, some + 25)}, lot)
        for at, seen in alone.items():
            seen.add(lot[at])
        assert together == alone
