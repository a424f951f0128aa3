"""The paths, environment variables and modules that code spells out, and what it writes to."""

import ast
import os
import re
import sys
from collections import defaultdict
from collections.abc import Callable
from fnmatch import fnmatchcase
from typing import Any

from prefect_chunks.engine.fingerprint.syntax import Chain, chain_of, name_of
from prefect_chunks.storage.redact import is_key_name

LookUp = Callable[[Chain], Any]
_JOINS = {"Path", "join", "joinpath", "glob", "str", "resolve", "abspath", "expanduser"}
_IMPORTS = ("import_module", "__import__", "locate", "resolve_name")
_IN_LOCAL_TIME = ("fromtimestamp", "astimezone", "mktime")
_PROBES = {"exists", "is_dir", "is_file", "isdir", "isfile"}
# A word under such a key, or one that is only compared, is not the folder of that name.
_LABELS = "type|role|kind|source|split|label|status|category|task"
_SAVES = re.compile(
    r"^(?!.*\.(load|read)\w*$).*"
    r"(imwrite|^(sf|soundfile)\.write|(?<![a-z])write_|Writer$|\b(save|export|sink_|to_parq))"
)
_LOADS = re.compile(r"(?i)read|load(?!s)|scan_|from_|open|session|getsize").search
_LOADS_FOLDER = re.compile(
    r"(read|scan)_\w+|load_(from_disk|dataset)|from_pretrained|dataset"
).fullmatch
_PROGRAM = re.compile(r"subprocess|Popen|check_(call|output)|os\.system")
# Any other file that a program is given by its full name is as likely to be read as written.
_WRITTEN_BY_PROGRAM = re.compile(r"\*|(^|/)(te?mp|out|output|scratch)[\d_.-][^/]*$").search


class Mentions:
    """Each is a text, with `*` for every part that is not known before the call."""

    def __init__(self) -> None:
        self.texts: dict[str, set[str]] = defaultdict(set)
        """Each with the code that fills in its last part, which tells two uses of it apart."""
        self.keys, self.variables, self.modules = set[str](), set[str](), set[str]()
        self.targets: dict[str, str] = {}
        """The paths that it writes to, each by "python", "native" code or another "program"."""
        self.given: dict[str, list[str]] = {}
        """By the name of a function, the arguments of the last call of it."""
        self.computed: set[str] = set()
        """The names of the functions that some call gives an argument which is not known."""
        self.sources: set[str] = set()
        """Patterns for the files that it passes to any other call, which presumably reads them."""
        self.loaded: set[str] = set()
        """The texts that it passes to a call named like a reader, and a program's in an unknown folder."""
        self.handed_on: set[str] = set()
        """The texts that it passes to a call other than `open`, which may look at the file unseen."""
        self.commits = self.passes_environment = False
        self.loads_cell = False
        """Whether it gives a value such as `row["path"]` to a reader that also takes folders."""
        self.probed: set[str] = set()
        """The paths of which it asks whether they exist."""
        self.flags: set[str] = set()
        """Those of them that only make a call fail."""
        self.of_setup: set[str] = set()
        """The texts that are only in statements that built an object, and so not used by a call."""

    def targets_of(self, *ways: str) -> set[str]:
        """Patterns for the absolute paths that it writes to, in these ways or in any."""
        return {anywhere(text) for text, way in self.targets.items() if way in ways or not ways}

    def outputs(self, *ways: str) -> set[str]:
        """The targets that it only writes: it spells the paths that fit them in one way."""
        return {t for t in self.targets_of(*ways) - {"*"} if len(self._spellings(t)) <= 1}

    def _spellings(self, target: str) -> set[str]:
        found, in_any_folder = set(), f"*/{os.path.basename(target)}"
        for text, last_parts in self.texts.items():
            if fnmatchcase(anywhere(text), in_any_folder if text.startswith("*/") else target):
                found |= last_parts
        return found

    def add(self, node: ast.AST, look_up: LookUp, local: dict[Chain, str]) -> None:
        """`look_up` gives the value of a name, or None. `local` is filled with those of a function."""
        children, name = list(ast.iter_child_nodes(node)), name_of(node)
        self.commits |= name in ("commit", "to_sql") or getattr(node, "arg", "") == "autocommit"
        self.passes_environment |= name == "environ" and not isinstance(node, ast.Subscript)
        self.variables.update(["TZ"] if name in _IN_LOCAL_TIME else [])
        match node:
            case ast.If(test, [*_, ast.Raise()], []) if "environ" not in ast.dump(node):
                self.flags.update(os.path.normpath(_spell(n, look_up)) for n in ast.walk(test))
                return
            case ast.keyword(keyword) if is_key_name(keyword):
                return
            case ast.Subscript(source, key) | ast.Call(ast.Attribute(source, "get"), [key, *_]):
                keys = self.variables if name_of(source) == "environ" else self.keys
                keys.add(_spell(key, look_up))
                children.remove(key)  # A key such as "data" is not the folder of that name.
                children = children[name_of(source) == "environ" :]
            case ast.Dict(names, values):
                pairs = zip(names, values, strict=True)
                children = [v for k, v in pairs if not (_is_word(k, _LABELS) and _is_word(v))]
            case ast.Compare():
                children = [child for child in children if not _is_word(child)]
            case ast.Call() if name in (
                "getLogger",
                "FileSystemLoader",
            ):  # Jinja's reads are all seen.
                return
            case ast.Assign([target], value) | ast.withitem(value, ast.Name() as target):
                local[chain_of(target)] = _spell(value, lambda c: local.get(c) or look_up(c))
            case ast.Call(_, [first, *_]) if name in ("getenv", *_IMPORTS):
                (self.variables if name == "getenv" else self.modules).add(_spell(first, look_up))
            case ast.Call(called, given) if name in _PROBES:
                self.probed.add(
                    _spell(given[0] if given else getattr(called, "value", node), look_up)
                )
            case ast.Call(ast.Attribute(start, "joinpath" | "glob"), parts):
                children = [start, *parts]  # The folder alone is not what is read.
            case ast.Call():
                self._add_targets(node, lambda chain: local.get(chain) or look_up(chain))
        if (text := _spell(node, look_up)).strip("*") and text != look_up(("__file__",)):
            last_part = re.split("/|, ", ast.unparse(node))[-1] if "*" in text else ""
            self.of_setup.discard(text)
            self.texts[text].add(re.sub(r"\bf'|\W", "", last_part))
            children = [child for child in children if "*" in _spell(child, look_up)]
        for child in children:
            self.add(child, look_up, local)

    def _add_targets(self, call: ast.Call, look_up: LookUp) -> None:
        called = ".".join(chain_of(call.func)) or name_of(call)
        given = [part for node in call.args for part in getattr(node, "elts", [node])]
        modes = {getattr(n, "value", 0) for n in [*given, *(k.value for k in call.keywords)]}
        if re.search("write_(text|bytes)$", called):
            self.targets.setdefault(_spell(getattr(call.func, "value", call), look_up), "python")
        elif name_of(call) == "open" and modes & {"w", "wb", "a", "ab"}:
            path = given[0] if called == "open" and given else getattr(call.func, "value", call)
            self.targets.setdefault(_spell(path, look_up), "python")
        elif (is_program := _PROGRAM.search(called)) or _SAVES.search(called):
            texts = {_spell(node, look_up) for node in given or [k.value for k in call.keywords]}
            for word in " ".join(texts).split() if is_program else ():  # As in a shell's command.
                texts.add(word)
                self.texts.setdefault(word, set())
            command = " ".join(_spell(node, look_up) for node in given if is_program)
            for module in re.findall(r" -m ([\w.]+)", command):
                for end in (".py", "/__main__.py"):
                    self.texts.setdefault(module.replace(".", "/") + end, set())
            self.passes_environment |= bool(is_program)
            self.loaded.update(text for text in texts if is_program and text.startswith("*/"))
            paths = {text for text in texts if re.search("[/.]", text)}
            paths = set(filter(_WRITTEN_BY_PROGRAM, paths)) if is_program else paths
            way = "program" if is_program else "native"
            self.targets |= dict.fromkeys(paths or texts & {"*"} or [os.devnull], way)
        elif name_of(call) not in _JOINS:
            self.given[name_of(call)] = passed = [_spell(node, look_up) for node in call.args]
            named = (_spell(keyword.value, look_up) for keyword in call.keywords)
            self.computed.update([name_of(call)] if "*" in "".join([*passed, *named]) else [])
            self.handed_on.update(() if called == "open" else map(anywhere, passed))
            if name_of(call) == "stat":
                self.handed_on.add(anywhere(_spell(getattr(call.func, "value", call), look_up)))
            self.loaded.update(passed if _LOADS(name_of(call)) else ())
            is_cell = any(isinstance(node, ast.Subscript) for node in call.args[:1])
            self.loads_cell |= is_cell and passed[0] == "*" and bool(_LOADS_FOLDER(name_of(call)))
            self.sources.update(anywhere(text) for text in passed if os.path.splitext(text)[1])


def _is_word(node: ast.AST | None, pattern: str = r"\w+") -> bool:
    return isinstance(node, ast.Constant) and bool(re.fullmatch(pattern, str(node.value)))


def anywhere(text: str) -> str:
    """A pattern for the absolute paths that a text may stand for."""
    return re.sub(r"^(?![/*])(\.\.?/|~/)*", "*/", os.path.normpath(text))


def _spell(node: ast.AST, look_up: LookUp) -> str:
    """The text or path that an expression gives."""
    value = look_up(chain) if (chain := chain_of(node)) else getattr(node, "value", None)
    match node:
        case _ if isinstance(value, str | os.PathLike):
            return str(value)
        case ast.JoinedStr(parts):
            return "".join(_spell(part, look_up) for part in parts)
        case ast.FormattedValue(inner):
            return _spell(inner, look_up)
        case ast.BinOp(left, ast.Add(), right):
            return _spell(left, look_up) + _spell(right, look_up)
        case ast.BinOp(left, ast.Div(), right):
            return os.path.join(_spell(left, look_up), _spell(right, look_up))
        case ast.Attribute(inner, "parent") | ast.Call(ast.Attribute(_, "dirname"), [inner]):
            return os.path.dirname(_spell(inner, look_up)) or "*"
        case ast.Subscript(ast.Attribute(inner, "parents"), ast.Constant(int(up))):
            return "/".join(_spell(inner, look_up).split("/")[: -1 - up]) or "*"
        case ast.Call(ast.Attribute(inner, "with_name"), [name]):
            return f"{os.path.dirname(_spell(inner, look_up)) or '*'}/{_spell(name, look_up)}"
        case ast.Call(called, [given]) if name_of(called) == "files":  # Of `importlib.resources`.
            package = _spell(given, look_up)
            return str([*getattr(sys.modules.get(package), "__path__", ()), package][0])
        case ast.Call(called, parts) if name_of(called) in _JOINS:
            start = _spell(getattr(called, "value", called), look_up).removeprefix("*")
            return os.path.join(start, *(_spell(part, look_up) for part in parts)) or "*"
        case ast.Call(called) if re.search("BytesIO|Temporary|mk.temp", name_of(called)):
            return os.devnull
    return "*"
