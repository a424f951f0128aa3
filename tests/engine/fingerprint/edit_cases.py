"""Small projects with one edit each, marked `«before¦after»`. Each defines a step `f`.

A case is its script, or a dict of files in which "$NAME" is an environment variable. `TRIAL` is true
in the second run only.
"""

HEAD = """
import collections, contextlib, dataclasses, enum, functools, glob, importlib, json, logging, os
import pickle, random, sqlite3, subprocess, sys, threading, time, typing, uuid
from pathlib import Path
HERE, TRIAL = Path(__file__).parent, sys.argv[1] == "after"
"""
SCHEMA = "\ndef f(row): return pydantic.TypeAdapter(Reply).json_schema()"
LATER = "from __future__ import annotations\nimport pydantic\n"
KEY = "«q8Zr2mXv7Lp4Tn9Wc3Yb6Hd1¦k5Jf9sQa2Ue7Rg4Vx8Nm3Cz6»"
RATES = "rate\n«1¦2»\n"
NATIVE = (
    "import pyarrow.csv\ndef rate(path): return pyarrow.csv.read_csv(path)['rate'][0].as_py()\n"
)
TABLE = """
with contextlib.closing(sqlite3.connect("names.db")) as db, db:
    if not db.execute("select 1 from sqlite_master").fetchall() or NAME != "a":
        db.executescript(f"create table if not exists t (n); delete from t; insert into t values ('{NAME}')")
"""
SETTINGS = """
from pydantic_settings import BaseSettings, SettingsConfigDict
class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="APP_", env_file="app.env", extra="ignore")
    tone: str = "dry"
    api_key: str = ""
"""
ORM = """
from sqlalchemy import Column, Integer, String, create_engine, select
from sqlalchemy.orm import DeclarativeBase, Session
with contextlib.closing(sqlite3.connect("items.db")) as db:
    if not db.execute("select 1 from sqlite_master").fetchall():
        db.executescript("create table items (id, a, b); insert into items values (0, 'a', 'b')")
class Base(DeclarativeBase): pass
class Item(Base):
    __tablename__ = "items"
    id = Column(Integer, primary_key=True)
    name = Column(COLUMN, String)
engine = create_engine("sqlite:///items.db")
def f(row):
    with Session(engine) as session: return session.scalar(select(Item)).name
"""
LIBRARY = {
    "site-packages/sdk/__init__.py": "def shout(): return «1¦2»",
    "site-packages/sdk-1.0.dist-info/RECORD": "sdk/__init__.py,,\n",
    "site-packages/sdk-1.0.dist-info/INSTALLER": "pip",
    "job.py": "sys.path.append(str(HERE / 'site-packages'))\nimport sdk\ndef f(row): return sdk.shout()",
}
ORIGIN = "site-packages/sdk-1.0.dist-info/direct_url.json"

CHANGES_ROWS = {
    "a native read in a config's output folder": {
        "job.py": """
            import pyarrow.dataset
            def read(row, config): return pyarrow.dataset.dataset(config["output_dir"], format="csv").head(1)
            f = functools.partial(read, config={"output_dir": "results"})""",
        "results/rates.csv": RATES,
    },
    "a column of an ORM's model": "COLUMN = '«a¦b»'" + ORM,
    "a prompt under a folder constant": {
        "job.py": "PROMPTS = HERE / 'prompts'\ndef f(row): return (PROMPTS / 'ask.md').read_text()",
        "prompts/ask.md": "«Ask¦Tell»",
    },
    "a prompt behind a warm cache": {
        "job.py": """
            @functools.cache
            def prompt(name): return (HERE / "prompts" / f"{name}.md").read_text()
            prompt("ask")
            def f(row): return prompt("ask")""",
        "prompts/ask.md": "«Ask¦Tell»",
    },
    "a prompt named like a secret": {
        "job.py": "def f(row): return open('reset_password.txt').read()",
        "reset_password.txt": "«Be brief.¦Be kind.»",
    },
    "a file that appears": {
        "job.py": "def f(row): return open('extra.txt').read() if os.path.exists('extra.txt') else ''",
        "«other¦extra».txt": "more",
    },
    "a file read in a thread of the call": {
        "job.py": """
            from concurrent.futures import ThreadPoolExecutor
            def load(name): return open(name.lower()).read()
            def f(row):
                with ThreadPoolExecutor() as pool: return pool.submit(load, "ASK.MD").result()""",
        "ask.md": "«Ask¦Tell»",
    },
    "a file read by an async function": {
        "job.py": "async def f(row): return open('ASK.MD'.lower()).read()",
        "ask.md": "«Ask¦Tell»",
    },
    "examples that the first row loads for all": {
        "job.py": """
            @functools.cache
            def examples(): return [open(f"shots/{n}.txt").read() for n in range(2)]
            def f(row): return examples()""",
        "shots/0.txt": "«a¦b»",
        "shots/1.txt": "c",
    },
    "a new file in a glob": {
        "job.py": "def f(row): return sorted(glob.glob('*.md'))",
        "a.md": "",
        "«b.txt¦b.md»": "",
    },
    "an edit under rglob": {
        "job.py": "def f(row): return [p.read_text() for p in sorted(HERE.rglob('*.md'))]",
        "notes/deep/a.md": "«a¦b»",
    },
    "a native read beside the script": {
        "job.py": NATIVE
        + "def f(row): return rate(os.path.join(os.path.dirname(__file__), 'r.csv'))",
        "r.csv": RATES,
    },
    "a native read under an attribute": {
        "job.py": NATIVE
        + """
class Job:
    def __init__(self, folder): self.folder = Path(folder)
    def __call__(self, row): return rate(self.folder / "r.csv")
f = Job("tables")""",
        "tables/r.csv": RATES,
    },
    "a native read that a variable names": {
        "job.py": NATIVE + "def f(row): return rate(os.environ['RATES'])",
        "tables/r.csv": RATES,
        "$RATES": "tables/r.csv",
    },
    "a native read that a file of settings names": {
        "job.py": NATIVE + "def f(row): return rate(json.load(open('config.json'))['rates'])",
        "config.json": '{"rates": "tables/r.csv"}',
        "tables/r.csv": RATES,
    },
    "a prompt that settings name, behind a warm cache": {
        "job.py": """
            @functools.cache
            def prompt(): return Path(json.load(open("config.json"))["prompt"]).read_text()
            prompt()
            def f(row): return prompt()""",
        "config.json": '{"prompt": "texts/ask.md"}',
        "texts/ask.md": "«Ask¦Tell»",
    },
    "a native read under a folder that is computed": {
        "job.py": NATIVE
        + "def f(row): return rate(Path(__file__).parents[0] / 'tables' / 'r.csv')",
        "tables/r.csv": RATES,
    },
    "a native read in one folder and a write in another, both attributes": {
        "job.py": NATIVE
        + """
class f:
    def __init__(self, source="tables", target="made"):
        self.source, self.target = Path(source), Path(target)
    def __call__(self, row):
        self.target.mkdir(exist_ok=True)
        pyarrow.csv.write_csv(pyarrow.table({"n": [1]}), self.target / f"{row['index']}.csv")
        return rate(next(self.source.iterdir()))""",
        "tables/r.csv": RATES,
    },
    "a script that the step runs": {
        "job.py": "def f(row): return subprocess.check_output([sys.executable, '-S', 'tool.py'])",
        "tool.py": "print(«1¦2»)",
    },
    "a file in a shell's command": {
        "job.py": "def f(row): return subprocess.check_output('sh tool.sh', shell=True)",
        "tool.sh": "echo «1¦2»",
    },
    "a context variable": "import contextvars\nTONE = contextvars.ContextVar('t', default='«a¦b»')\n"
    "def f(row): return TONE.get()",
    "an option that the step raises and only a library reads": """
        @dataclasses.dataclass
        class Options:
            limit: int
        OPTIONS = Options(«1¦5»)
        def f(row):
            options = dataclasses.replace(OPTIONS)
            options.limit += 1
            return dataclasses.asdict(options)""",
    "another job's output": """
        import prefect_chunks
        prefect_chunks.map_direct([{"n": «1¦2»}], None, "first", workers=0)
        def f(row): return prefect_chunks.load("first")[0]""",
    "another job's result": """
        import prefect_chunks
        FIRST = prefect_chunks.map_direct([{"n": «1¦2»}], None, "first", workers=0)
        def f(row): return FIRST.load()[0]""",
    "a native read in SQL": {
        "job.py": "import duckdb\n"
        "def f(row): return duckdb.connect().sql(\"select rate from 'r.csv'\").fetchall()",
        "r.csv": RATES,
    },
    "a native connection": {
        "job.py": """
            import duckdb
            db = duckdb.connect()
            db.execute("create table t as from read_csv('r.csv')")
            def f(row): return db.sql("from t").fetchall()""",
        "r.csv": RATES,
    },
    "a lookup in SQLite": "NAME = '«a¦b»'"
    + TABLE
    + "def f(row): return sqlite3.connect('names.db').execute('select n from t').fetchone()[0]",
    "a lookup through an open connection": "NAME = '«a¦b»'"
    + TABLE
    + "DB = sqlite3.connect(HERE / 'names.db', check_same_thread=False)\n"
    "def f(row): return DB.execute('select n from t').fetchone()[0]",
    "a setting beside a key in a file": {
        "job.py": "def f(row): return json.load(open('config.json'))['model']",
        "config.json": '{"api_key": "q8Zr2mXv7Lp4Tn9Wc3Yb6Hd1", "model": "«small¦large»"}',
    },
    "a template in text": "import jinja2\nT = jinja2.Template('«Hi¦Bye» {{ n }}')\n"
    "def f(row): return T.render(n=1)",
    "an include that was rendered before": {
        "job.py": """
            import jinja2
            ENV = jinja2.Environment(loader=jinja2.FileSystemLoader(HERE / "views"))
            ENV.get_template("page.html").render()
            def f(row): return ENV.get_template("page.html").render()""",
        "views/page.html": "{% include 'parts/foot.html' %}",
        "views/parts/foot.html": "«a¦b»",
    },
    "a variable that gets set": {
        "job.py": "def f(row): return os.getenv('TONE', 'dry')",
        "$«OTHER¦TONE»": "warm",
    },
    "a variable with a computed name": {
        "job.py": "def f(row): return os.environ.get('tone'.upper() + '_2')",
        "$TONE_2": "«dry¦warm»",
    },
    "a variable behind a warm cache": {
        "job.py": "@functools.cache\ndef tone(): return os.environ['TONE']\ntone()\n"
        "def f(row): return tone()",
        "$TONE": "«dry¦warm»",
    },
    ".env loaded at import": {
        "job.py": "import dotenv\ndotenv.load_dotenv('.env')\ndef f(row): return os.environ['TONE']",
        ".env": "TONE=«dry¦warm»",
    },
    ".env loaded by the class": {
        "job.py": """
            import dotenv
            class f:
                def __init__(self): dotenv.load_dotenv(".env")
                def __call__(self, row): return os.environ["TONE"]""",
        ".env": "TONE=«dry¦warm»",
    },
    "settings from their own file": {
        "job.py": SETTINGS + "def f(row): return Settings().tone",
        "app.env": "APP_TONE=«dry¦warm»",
    },
    "settings made at import": {
        "job.py": SETTINGS + "S = Settings()\ndef f(row): return S.tone",
        "$app_tone": "«dry¦warm»",
    },
    "a client's address": "import openai\nC = openai.AsyncOpenAI(api_key='x', "
    "base_url='http://127.0.0.1:«1¦2»')\ndef f(row): return str(C.base_url)",
    "a client's header": "import anthropic\nC = anthropic.Anthropic(api_key='x', default_headers="
    "{'anthropic-beta': '«a¦b»'})\ndef f(row): return C.default_headers['anthropic-beta']",
    "the address of a client that the class builds": {
        "job.py": """
            import openai
            class f:
                def __init__(self): self.client = openai.OpenAI(api_key="x")
                def __call__(self, row): return str(self.client.base_url)""",
        "$OPENAI_BASE_URL": "http://127.0.0.1:«1¦2»",
    },
    "a module that the row chooses": {
        "job.py": "import kinds.k0\ndef f(row): return importlib.import_module(f\"kinds.k{row['index']}\").N",
        "kinds/k0.py": "from base import N",
        "kinds/k1.py": "N = 0",
        "base.py": "N = «1¦2»",
    },
    "a module imported under another name": {
        "job.py": "def f(row):\n    import tools.text as t\n    return t.size()",
        "tools/text.py": "def size(): return «1¦2»",
    },
    "a function imported under another name": {
        "job.py": "def f(row):\n    from tools import size as s\n    return s()",
        "tools.py": "def size(): return «1¦2»",
    },
    "a function in globals()": "def k0(): return «1¦2»\ndef f(row): return globals()['k' + '0']()",
    "a function in a module by getattr": {
        "job.py": "import tools\ndef f(row): return getattr(tools, 'si' + 'ze')()",
        "tools.py": "def size(): return «1¦2»",
    },
    "a registered function": """
        class Registry:
            def __init__(self): self.known = {}
            def __call__(self, function): self.known[function.__name__] = function
        register = Registry()
        @register
        def size(): return «1¦2»
        def f(row): return register.known["size"]()""",
    "a package from a folder": LIBRARY | {ORIGIN: '{"url": "file:///src/sdk", "dir_info": {}}'},
    "a package from git": LIBRARY
    | {ORIGIN: '{"url": "ssh://host/sdk", "vcs_info": {"vcs": "git"}}'},
    "a model that is defined later": LATER
    + "class Reply(pydantic.BaseModel):\n    steps: list[Step] | None\n"
    "class Step(pydantic.BaseModel):\n    why: str = pydantic.Field(max_length=«5¦9»)" + SCHEMA,
    "a TypedDict that is defined later": "import pydantic, typing_extensions as te\n"
    "class Reply(te.TypedDict):\n    a: 'list[Step]'\n"
    "class Step(te.TypedDict«¦, total=False»):\n    n: int" + SCHEMA,
    "an enum in a schema": LATER + "class Tone(str, enum.Enum):\n    A = '«a¦b»'\n"
    "@dataclasses.dataclass\nclass Reply:\n    tone: Tone" + SCHEMA,
    "a schema's docstring": "import pydantic\nclass Reply(pydantic.BaseModel):\n    '«A¦B»'"
    + SCHEMA,
    "a schema's configuration": "import pydantic\n"
    "class Reply(pydantic.BaseModel, extra='«allow¦forbid»'):\n    a: int" + SCHEMA,
    "a generic schema": "import pydantic\nT = typing.TypeVar('T')\n"
    "class Page(pydantic.BaseModel, typing.Generic[T]):\n    a: T\nReply = Page[«int¦str»]"
    + SCHEMA,
    "a type adapter": "import pydantic\nclass A(pydantic.BaseModel):\n    a: «int¦str»\n"
    "T = pydantic.TypeAdapter(list[A])\ndef f(row): return T.json_schema()",
    "a tool's alias": LATER
    + "Unit = typing.Literal['c'«¦, 'f'»]\ndef Reply(unit: Unit): ..."
    + SCHEMA,
    "a one-word text under a secret's name": "T = {'password': '«Passwort¦Kennwort»'}\n"
    "def f(row): return T['password']",
    "a template's name under a secret's name": "def f(row): return dict(reset_password='mail_v«1¦2».j2')",
    "examples that were added before the run": """
        class Ask:
            def __init__(self): self.shots = []
            def add(self, shot): self.shots.append(shot)
            def __call__(self, row): return list(self.shots)
        f = Ask()
        f.add("«a¦b»")""",
    "a vocabulary that was filled before the run": """
        IDS = {}
        def id_of(word): return IDS.setdefault(word, len(IDS))
        for word in "«ab¦ba»": id_of(word)
        def f(row): return id_of("a")""",
    "a model that was chosen before the run": """
        _model = None
        def model(name="small"):
            global _model
            if _model is None: _model = name
            return _model
        model("«a¦b»")
        def f(row): return model()""",
    "a value that is logged and returned": """
        TONE = "«dry¦warm»"
        def f(row):
            tone = TONE
            logging.info("%s", tone)
            return tone""",
    "an attribute that only a library reads": """
        @dataclasses.dataclass
        class Options:
            heat: float = 0.0
        OPTIONS = Options(«1¦2»)
        def f(row): return dataclasses.asdict(OPTIONS)""",
    "two constants that swap their values": "A, B = «1, 2¦2, 1»\ndef f(row): return A - B",
    "a constant in a class inside the function": """
        TONE = "«dry¦warm»"
        def f(row):
            class Style: tone = TONE
            return vars(Style)["tone"]""",
    "a subclass of a native type": "class Shots(collections.deque): pass\nS = Shots('«a¦b»')\n"
    "def f(row): return list(S)",
    "the end of a long chain of calls": "def g0(): return «1¦2»\n"
    + "".join(f"def g{n + 1}(): return g{n}()\n" for n in range(200))
    + "def f(row): return g200()",
    "variables with a prefix": {
        "job.py": "def f(row): return [v for k, v in os.environ.items() if k.startswith('APP_')]",
        "$APP_TONE": "«dry¦warm»",
    },
    "a cell of a table": "import pandas\nT = pandas.DataFrame({'a': ['x', '«y¦z»']})\n"
    "def f(row): return T.a[1]",
    "a named tuple's default": "class P(typing.NamedTuple):\n    n: int = «1¦2»\ndef f(row): return P()",
    "a parsed argument": """
        import argparse
        parser = argparse.ArgumentParser()
        parser.add_argument("side")
        args = parser.parse_args()
        def f(row): return args.side""",
    "a client's model in a wrapper": """
        import openai
        @dataclasses.dataclass
        class Model:
            client: object
            name: str
        M = Model(openai.OpenAI(api_key="none"), "«a¦b»")
        def f(row): return M.name if M.client else None""",
    "a pickle that the class loads": {
        "job.py": """
            Path("m.pkl").write_bytes(pickle.dumps(«1¦2»))
            class f:
                def __init__(self): self.n = pickle.loads(next(HERE.glob("*.pkl")).read_bytes())
                def __call__(self, row): return self.n""",
    },
    "a seed": "R = random.Random(«1¦2»)\ndef f(row): return R.getstate()[1][1]",
    "a fitted model": "from sklearn.linear_model import Ridge\nM = Ridge().fit([[0], [1]], [0, «1¦2»])\n"
    "def f(row): return float(M.predict([[1]])[0])",
    "a tokenizer's truncation": """
        from tokenizers import Tokenizer, models, pre_tokenizers
        T = Tokenizer(models.WordLevel({"a": 0}, unk_token="a"))
        T.pre_tokenizer = pre_tokenizers.Whitespace()
        T.enable_truncation(«1¦2»)
        def f(row): return T.encode("a a a").ids""",
    "a flag file without an extension": {
        "job.py": """
        def f(row): return os.path.exists('STRICT')
        """,
        "«x¦STRICT»": "1",
    },
    "a folder that appears": {
        "job.py": """
        def f(row): return (HERE / 'adapter').is_dir()
        """,
        "«x¦adapter»/a.bin": "1",
    },
    "the environment in a template": {
        "job.py": """
        def f(row): return '{TONE}'.format(**os.environ)
        """,
        "$TONE": "«a¦b»",
    },
    "a variable in a copy of the environment": {
        "job.py": """
        def f(row):
            env = dict(os.environ)
            return env['TONE']
        """,
        "$TONE": "«a¦b»",
    },
    "a variable in a shell's command": {
        "job.py": """
        def f(row): return subprocess.check_output('echo $TONE', shell=True)
        """,
        "$TONE": "«a¦b»",
    },
    "the class of a pickled model": {
        "job.py": """
        import joblib
        if not TRIAL:
            import pk
            joblib.dump(pk.M(), 'm.joblib')
        class f:
            def __init__(s):
                s.m = joblib.load('m.joblib')
            def __call__(s, row): return s.m.g()
        """,
        "pk.py": "class M:\n def g(s): return «1¦2»",
    },
    "a pickled class that is named like one of the step's": {
        "job.py": """
        class M: n = 1
        if not TRIAL:
            import pk
            Path('m.pkl').write_bytes(pickle.dumps(pk.M()))
        def f(row): return pickle.loads(Path('m.pkl').read_bytes()).g() + M.n
        """,
        "pk.py": "class M:\n def g(s): return «1¦2»",
    },
    "the script's class in a pickle": """
        class M:
            def g(s): return «1¦2»
        Path('m.pkl').write_bytes(pickle.dumps(M()))
        def f(row): return pickle.loads(Path('m.pkl').read_bytes()).g()
        """,
    "a function that a text names": {
        "job.py": """
        import pkgutil
        def f(row): return pkgutil.resolve_name('pk:g')()
        """,
        "pk.py": "def g(): return «1¦2»",
    },
    "what a class that settings name imports": {
        "job.py": """
        import pydoc
        CFG = {'_target_': 'pk.models.M'}
        def f(row): return pydoc.locate(CFG['_target_'])().g()
        """,
        "pk/__init__.py": "",
        "pk/models.py": "from .util import X\nclass M:\n def g(s): return X",
        "pk/util.py": "X=«1¦2»",
    },
    "a module that the step runs": {
        "job.py": """
        def f(row):
            return subprocess.check_output([sys.executable, '-m', 'tool'])
        """,
        "tool.py": "print(«1¦2»)",
    },
    "what a script that the step runs imports": {
        "job.py": """
        def f(row): return subprocess.check_output([sys.executable, 'tool.py'])
        """,
        "tool.py": "import lib\nprint(lib.X)",
        "lib.py": "X=«1¦2»",
    },
    "a file that is opened for update and only read": {
        "job.py": """
        import numpy as np
        def f(row): return int(np.memmap('a.bin')[0])
        """,
        "a.bin": "«1¦2»",
    },
    "a metaclass": """
        class Me(type):
            def g(c): return «1¦2»
        class A(metaclass=Me): pass
        def f(row): return A.g()
        """,
    "a dataclass without a repr": """
        @dataclasses.dataclass(repr=«True¦False»)
        class M: a: int
        def f(row): return repr(M(1))[:3]
        """,
    "a Struct's spelling": """
        import msgspec
        class M(msgspec.Struct, rename='«camel¦upper»'): a_b: int
        def f(row): return msgspec.json.schema(M)
        """,
    "a queue that the script filled": """
        import queue
        Q = queue.Queue()
        Q.put('«a¦b»')
        def f(row): return Q.queue[0]
        """,
    "a lazy frame's file": {
        "job.py": """
        import polars as pl
        L = pl.scan_csv('rates.csv')
        def f(row): return L.collect()['rate'][0]
        """,
        "rates.csv": RATES,
    },
    "a database in memory that a library filled": {
        "job.py": """
        import pandas as pd
        db = sqlite3.connect(':memory:', check_same_thread=False)
        pd.read_csv('rates.csv').to_sql('t', db)
        def f(row): return db.execute('select * from t').fetchall()
        """,
        "rates.csv": RATES,
    },
    "a database in memory that a function filled": """
        db = sqlite3.connect(':memory:', check_same_thread=False)
        def fill(d): d.execute('create table t as select «1¦2»')
        fill(db)
        def f(row): return db.execute('select * from t').fetchall()
        """,
    "an entry of an entry": """
        CFG = {'m': {'name': '«a¦b»'}, 'w': 1}
        def f(row): return CFG['m']['name']
        """,
    "an entry that gets added": """
        CFG={'w':1,«¦'t':2»}
        def f(row): return CFG.get('t',1)
        """,
    "an entry's default": """
        CFG = {'w': 1}
        D = «1¦2»
        def f(row): return CFG.get('t', D)
        """,
    "an entry of a dict that is also used whole": """
        CFG = {'w': «1¦2», 'a': 1}
        def f(row): return (CFG['a'], len(str(CFG)), {**CFG})
        """,
    "a native read that an entry names": {
        "job.py": NATIVE + "CFG = {'p': 'rates.csv'}\ndef f(row): return rate(CFG['p'])",
        "rates.csv": RATES,
    },
    "a module's function named get": {
        "job.py": """
        import cfg
        def f(row): return (cfg.C['a'], cfg.get('b'))
        """,
        "cfg.py": "C={'a':1}\ndef get(k): return «1¦2»",
    },
    "a temporary folder that the script filled": """
        import tempfile
        T = Path(tempfile.mkdtemp())
        (T / 'p.txt').write_text('«1¦2»')
        def f(row): return (T / 'p.txt').read_text()
        """,
    "a file that an entry names and that appears": {
        "job.py": """
        CONFIG = {'stop': 'stop.txt'}
        def f(row): return os.path.exists(CONFIG['stop'])
        """,
        "«other¦stop».txt": "a",
    },
    "a row's file in a folder that appears": {
        "job.py": """
        def f(row): return (Path('overrides') / f"{row['index']}.txt").exists()
        """,
        "«other¦overrides»/0.txt": "a",
    },
    "a file that appears earlier in a search path": {
        "job.py": """
        def f(row):
            return [os.path.isfile(os.path.join(d, 'prompt' + '.txt')) for d in ('local', 'defaults')]
        """,
        "«other¦local»/prompt.txt": "a",
    },
}

LEAVES_ROWS = {
    "metrics in the default output folder of settings": {
        "job.py": """
            import pydantic_settings
            class Settings(pydantic_settings.BaseSettings):
                scale: int = 2
                output_dir: Path = Path("results")
            def f(row): return Settings().scale""",
        "results/metrics.json": "«1¦2»",
    },
    "metrics in a config's output folder": {
        "job.py": """
            def score(row, config): return config["scale"]
            f = functools.partial(score, config={"scale": 2, "output_dir": "results"})""",
        "results/metrics.json": "«1¦2»",
    },
    "a temporary folder that is an argument": """
        import tempfile
        def work(row, folder): return os.path.isdir(folder)
        f = functools.partial(work, folder=tempfile.mkdtemp())""",
    "a start time for a logger that is fetched inline": """
        START = time.time()
        def f(row):
            logging.getLogger("job").info("%f", time.time() - START)
            return 1""",
    "a file that a program makes unless it is there": """
        def f(row):
            made = Path('made') / f"{row['index']}.wav"
            made.parent.mkdir(exist_ok=True)
            if not made.exists():
                subprocess.run(['cp', sys.executable, str(made)])
            return 1
        """,
    "entries that the step does not read": """
        CFG = {'m': 'a', 'out': '«a¦b»', 't': time.time()}
        def f(row): return CFG.get('m', 'x')
        """,
    "a counter in a dict, after a trial": """
        S = {'n': 0}
        def f(row):
            S['n'] += 1
            return 1
        if TRIAL: f({'index': 0})
        """,
    "a connection in a dict": """
        R = {'db': sqlite3.connect(':memory:', check_same_thread=False)}
        def f(row): return R['db'].execute('select 1').fetchall()
        """,
    "an id that is appended to a log": r"""
        RUN = uuid.uuid4().hex
        def f(row):
            with open('calls.jsonl', 'a') as h:
                h.write(json.dumps({'run': RUN}) + '\n')
            return 1
        """,
    "a graph that was used": """
        import networkx as nx
        G = nx.path_graph(3)
        def f(row): return nx.shortest_path_length(G, 0, 2)
        if TRIAL:
            G.edges
            f({'index': 0})
        """,
    "a tracer": """
        from opentelemetry import trace
        from opentelemetry.sdk.trace import TracerProvider
        trace.set_tracer_provider(TracerProvider())
        T = trace.get_tracer('a')
        def f(row):
            with T.start_as_current_span('x'): return 1
        """,
    "a queue that was used": """
        import queue
        Q = queue.Queue()
        for n in range(2):
            Q.put(n)
        def f(row):
            Q.put(Q.get())
            return 1
        if TRIAL: f({'index': 0})
        """,
    "a file that is opened for update and changed": """
        import numpy as np
        if not TRIAL: np.zeros(4).tofile('o.bin')
        def f(row):
            m = np.memmap('o.bin', float)
            m[row['index']] = time.time()
            m.flush()
            return 1
        """,
    "a comment beside a class that the step pickles": """
        @dataclasses.dataclass
        class R: a: int
        def f(row): return pickle.loads(pickle.dumps(R(1))).a
        """,
    "texts that only look like names in a module": {
        "job.py": """
        def f(row): return ('train.jsonl', 'tool.name')
        """,
        "train.py": "print(«1¦2»)",
        "tool.py": "X=«1¦2»",
    },
    "a folder that the step makes": """
        def f(row):
            if not os.path.exists('frames'):
                os.makedirs('frames')
            Path('frames', str(row['index'])).write_text(str(time.time()))
            return 1
        """,
    "a connection that is printed and closed at exit": """
        import atexit
        db = sqlite3.connect(':memory:', check_same_thread=False)
        atexit.register(db.close)
        print(db, time.time())
        def f(row): return db.execute('select 1').fetchall()
        """,
    "an ORM's model": "COLUMN = 'a'" + ORM + "if TRIAL: f({})",
    "another file beside the prompt": {
        "job.py": "PROMPTS = HERE / 'prompts'\ndef f(row): return (PROMPTS / 'ask.md').read_text()",
        "prompts/ask.md": "Ask",
        "prompts/other.md": "«a¦b»",
    },
    "a folder named like a key": {
        "job.py": "def f(row): return {'data': {'data': 1}['data'], 'n': row.get('data')}",
        "data/notes.txt": "«a¦b»",
    },
    "a flag file that only makes calls fail": {
        "job.py": "def f(row):\n    if os.path.exists('stop.flag'): raise OSError\n    return 1",
        "«a¦b».flag": "",
    },
    "a key in a file of settings": {
        "job.py": "def f(row): return json.load(open('config.json'))['model']",
        "config.json": '{"api_key": "' + KEY + '", "model": "small"}',
    },
    "a key in a file of its own": {
        "job.py": "def f(row): return len(open('api_key.txt').read())",
        "api_key.txt": KEY + "\n",
    },
    "a key and an unread variable in .env": {
        "job.py": "import dotenv\ndotenv.load_dotenv('.env')\n"
        "def f(row): return os.environ['TONE'] + str(len(os.environ['ACME_TOKEN']))",
        ".env": f"TONE=dry\nACME_TOKEN={KEY}\nLEVEL=«1¦2»",
    },
    "a key and an unread variable in the settings' file": {
        "job.py": SETTINGS.replace("app.env", ".env") + "def f(row): return Settings().tone",
        ".env": f"APP_TONE=dry\nAPP_API_KEY={KEY}\nLEVEL=«1¦2»",
        "$UNRELATED": "«1¦2»",
    },
    "a copy of the environment": {
        "job.py": "def f(row): return subprocess.run(['true'], env={**os.environ}).returncode",
        "$UNRELATED": "«1¦2»",
    },
    "a cache in a JSON file": """
        def f(row):
            path = HERE / "seen.json"
            seen = json.loads(path.read_text()) if path.exists() else []
            path.write_text(json.dumps([*seen, time.time()]))
            return 1""",
    "a cache in SQLite": """
        def f(row):
            with contextlib.closing(sqlite3.connect("cache.db")) as db, db:
                db.execute("create table if not exists t (n)")
                db.execute("insert into t values (?)", [time.time()])
            return 1""",
    "a folder that native code writes": """
        import pyarrow.csv
        OUT = HERE / "tables"
        OUT.mkdir(exist_ok=True)
        (OUT / "old.csv").touch()
        def f(row):
            pyarrow.csv.write_csv(pyarrow.table({"t": [time.time()]}), OUT / f"{row['index']}.csv")
            return 1""",
    "a model that is downloaded on first use": """
        class f:
            def __init__(self, folder="models"):
                os.makedirs(folder, exist_ok=True)
                if not os.listdir(folder): Path(folder, "w.bin").write_text("1")
                self.weights = Path(folder, "w.bin").read_text()
            def __call__(self, row): return self.weights""",
    "a temporary file": """
        import tempfile
        def f(row):
            with tempfile.NamedTemporaryFile() as file: return open(file.name).read()""",
    "a logger, a bar and a start time": """
        import datetime, tqdm
        logging.basicConfig(filename="run.log", level="INFO")
        LOG, BAR, START = logging.getLogger("job"), tqdm.tqdm(disable=True), time.time()
        RUN, DAY = uuid.uuid4().hex, datetime.datetime.now()
        def f(row):
            elapsed = time.time() - START
            LOG.info(f"{RUN} {DAY}: {elapsed:.1f} s")
            BAR.update()
            return 1""",
    "a log that is named by the time": """
        LOG = HERE / f"run_{time.time_ns()}.jsonl"
        def f(row):
            with LOG.open("a") as log: log.write("called")
            return 1""",
    "a counter that is logged": """
        import itertools
        CALLS = itertools.count()
        def f(row):
            logging.info("call %d", next(CALLS))
            return 1
        if TRIAL: f({})""",
    "answers in a database that the script made": """
        DB = sqlite3.connect("answers.db", check_same_thread=False)
        DB.executescript("pragma journal_mode=wal; create table if not exists answers (n)")
        def f(row):
            with DB: DB.execute("INSERT OR REPLACE INTO answers VALUES (?)", [time.time()])
            return 1""",
    "answers in DuckDB": """
        import duckdb
        DB = duckdb.connect("answers.duckdb")
        DB.execute("create table if not exists answers (n double)")
        def f(row):
            DB.execute("insert into answers values (?)", [time.time()])
            return 1""",
    "a comment in a script that starts a program": """
        def f(row): return subprocess.run(["true", Path(__file__).name]).returncode
        UNUSED = «1¦2»""",
    "a start time in an attribute": """
        class Job:
            def __init__(self): self.began, self.done = time.time(), 0
            def __call__(self, row):
                self.done += 1
                if self.done % 100 == 0: print(self.done / (time.time() - self.began))
                return 1
        f = Job()
        if TRIAL: f({})""",
    "a token bucket": """
        class Bucket:
            def __init__(self, rate):
                self.rate, self.tokens, self.lock = rate, rate, threading.Lock()
                self.at = time.monotonic()
            def take(self, n):
                with self.lock:
                    now = time.monotonic()
                    self.tokens = min(self.rate, self.tokens + (now - self.at) * self.rate) - n
                    self.at = now
                    if self.tokens < 0: time.sleep(-self.tokens / self.rate)
        BUCKET = Bucket(1000)
        def f(row):
            BUCKET.take(1)
            return 1""",
    "pacing by a global": """
        last = time.time()
        def f(row):
            global last
            time.sleep(max(0, last + 0.001 - time.time()))
            last = time.time()
            return 1""",
    "jitter": "R = random.Random()\ndef f(row):\n    time.sleep(R.random() / 1000)\n    return 1",
    "a cache, totals and a lazy client after a trial": """
        import httpx
        CACHE, USAGE, _client = {}, {"calls": 0}, None
        def client():
            global _client
            if _client is None: _client = httpx.Client(base_url="http://127.0.0.1:1")
            return _client
        def ask(text):
            if text not in CACHE:
                USAGE["calls"] += 1
                CACHE[text] = client().base_url.host + text
            return CACHE[text]
        def f(row): return ask("a")
        if TRIAL: ask("trial")
        print(USAGE)""",
    "a cached property": """
        class Job:
            @functools.cached_property
            def table(self): return {"a": 1}
            def __call__(self, row): return self.table["a"]
        f = Job()
        if TRIAL: f({})""",
    "clients that were used, with other keys and timeouts": f"""
        import anthropic, openai
        A = openai.AsyncOpenAI(api_key="{KEY}", timeout=«5¦9»)
        B = anthropic.Anthropic(api_key="{KEY}", max_retries=«1¦2»)
        C = anthropic.AsyncAnthropic(api_key="x").messages
        if TRIAL: A.chat.completions, A.default_headers, B.messages, B.default_headers
        def f(row): return [str(A.base_url), str(B.base_url), bool(C)]""",
    "a session with cookies": """
        import requests
        S = requests.Session()
        def f(row): return S.max_redirects
        def log_in(): S.cookies.set("id", "1")
        if TRIAL: log_in()""",
    "an AWS client": """
        import boto3
        C = boto3.client("s3", region_name="us-east-1", endpoint_url="http://127.0.0.1:1")
        def f(row): return C.meta.endpoint_url
        def sign(): C.generate_presigned_url("list_buckets")
        if TRIAL: sign()""",
    "a schema that was used": LATER + "class Reply(pydantic.BaseModel):\n    steps: list[Step]\n"
    "class Step(pydantic.BaseModel):\n    why: str = 'x'\nif TRIAL: Reply(steps=[])\n"
    "def f(row): return Reply(steps=[{}]).model_dump()",
    "a template that was rendered": {
        "job.py": """
            import jinja2
            T = jinja2.Environment(loader=jinja2.FileSystemLoader(HERE / "views")).get_template("a.j2")
            def f(row): return T.render()
            if TRIAL: f({})""",
        "views/a.j2": "{% include 'b.j2' %}",
        "views/b.j2": "b",
    },
    "a pipeline that was used": """
        from sklearn.feature_extraction.text import CountVectorizer
        from sklearn.linear_model import LogisticRegression
        from sklearn.pipeline import make_pipeline
        P = make_pipeline(CountVectorizer(), LogisticRegression()).fit(["aa bb", "cc dd"], [0, 1])
        def f(row): return int(P.predict(["aa"])[0])
        if TRIAL: f({})""",
    "tables that were used": """
        import datasets, pandas, pyarrow
        T = pandas.DataFrame({"a": ["x", None], "b": [1, 2]}).set_index("b")
        A, D = pyarrow.table({"a": ["x", None]}), datasets.Dataset.from_dict({"a": [1]})
        def f(row): return T.loc[1, "a"], A["a"][0].as_py(), D[0]
        if TRIAL: f({})""",
    "other jobs' unchanged outputs": """
        import prefect_chunks
        FIRST = prefect_chunks.map_direct([{"n": 1}], lambda r: {"m": 2}, "first", workers=0)
        def f(row): return FIRST.load()[0], prefect_chunks.load("first")[0]""",
    "totals that an earlier job added to": """
        import prefect_chunks
        class Usage:
            def __init__(self): self.tokens, self.times = 0, []
            def add(self, n): self.tokens += n; self.times.append(time.time())
        USAGE = Usage()
        def first(given): USAGE.add(3)
        prefect_chunks.map_direct(range(1), lambda r: first(r) or {}, "first", workers=0)
        def f(row):
            USAGE.add(1)
            return 1""",
    "a sliding window of call times": """
        class Window:
            def __init__(self): self.calls, self.gate = collections.deque(), threading.Semaphore(2)
            def wait(self):
                now = time.monotonic()
                while self.calls and now - self.calls[0] > 1: self.calls.popleft()
                if len(self.calls) > 99: time.sleep(0.01)
                self.calls.append(now)
        WINDOW = Window()
        def f(row):
            WINDOW.wait()
            return 1
        if TRIAL: f({})""",
    "a limiter that is entered": """
        class Limiter:
            def __init__(self): self.next = time.monotonic()
            def __enter__(self):
                time.sleep(max(0, self.next - time.monotonic()))
                self.next = time.monotonic()
            def __exit__(self, *error): pass
        LIMITER = Limiter()
        def f(row):
            with LIMITER: return 1""",
    "a limiter that decorates": """
        def limited(function):
            last = [time.time()]
            def wrapper(*args):
                wait = last[0] + 0.001 - time.time()
                if wait > 0: time.sleep(wait)
                last[0] = time.time()
                return function(*args)
            return wrapper
        @limited
        def ask(): return 1
        def f(row): return ask()""",
    "a retrying decorator": """
        import tenacity
        @tenacity.retry(stop=tenacity.stop_after_attempt(2))
        def ask(): return 1
        def f(row): return ask()
        if TRIAL: ask()""",
    "an unchanged lookup in SQLite": "NAME = 'a'"
    + TABLE
    + "def f(row): return sqlite3.connect('names.db').execute('select n from t').fetchone()[0]",
    "a comment in a package from a folder": LIBRARY
    | {
        ORIGIN: '{"dir_info": {}}',
        "site-packages/sdk/__init__.py": "def shout(): return 1  # «a¦b»",
    },
}

MODEL = """
import torch, transformers
def build(seed):
    torch.manual_seed(seed)
    sizes = dict(hidden_size=4, num_hidden_layers=1, num_attention_heads=1, intermediate_size=4)
    return transformers.BertModel(transformers.BertConfig(vocab_size=4, **sizes)).eval()
def embed(model): return model(torch.tensor([[1, 2]])).pooler_output.tolist()
"""
LOADED = """
class f:
    def __init__(self): self.model = transformers.AutoModel.from_pretrained("encoder")
    def __call__(self, row): return embed(self.model)
"""
FAST = """
import tokenizers, transformers
core = tokenizers.Tokenizer(tokenizers.models.WordLevel({"p": 0, "x": «1¦?»}, unk_token="p"))
transformers.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="p").save_pretrained("words")
T = transformers.AutoTokenizer.from_pretrained("words")
def f(row): return T("x")["input_ids"]
if TRIAL: T(["x"], padding=True, truncation=True, max_length=3)
"""
MODELS_CHANGE_ROWS = {
    "torch's default type": """
        import torch
        torch.set_default_dtype(torch.float«32¦64»)
        def f(row): return (torch.ones(1) / 3).item()
        """,
    "an autocast around the job": """
        import torch
        torch.autocast('cpu', torch.bfloat16, enabled=«False¦True»).__enter__()
        def f(row): return (torch.ones(1, 1) / 3 @ torch.ones(1, 1)).item()
        """,
    "weights that the class loads": MODEL + "build(«1¦2»).save_pretrained('encoder')" + LOADED,
    "weights in memory": MODEL + "M = build(«1¦2»)\ndef f(row): return embed(M)",
    "weights in a module with a lock": """
        import torch
        M = torch.nn.Sequential(torch.nn.Linear(1, 1, bias=False, dtype=torch.bfloat16))
        M.lock = threading.Lock()
        def train(): torch.nn.init.constant_(M[0].weight, «1¦2»)
        train()
        def f(row): return M[0].weight.item()""",
    "a safetensors file": """
        import numpy, safetensors.numpy as st
        st.save_file({"w": numpy.array([«1¦2»])}, "head.safetensors")
        class f:
            def __init__(self): self.w = st.load_file(HERE / "head.safetensors")["w"]
            def __call__(self, row): return self.w.tolist()""",
    "a tokenizer's vocabulary": FAST.replace("?", "2"),
}
MODELS_LEAVE_ROWS = {
    "gradients that the script turned off": """
        import torch
        torch.set_grad_enabled(False)
        def f(row):
            return (torch.ones(1, requires_grad=True) * 2).numpy().tolist()
        """,
    "weights that were saved again": MODEL + "build(1).save_pretrained('encoder')" + LOADED,
    "a model that was tried": MODEL + "M = build(1)\ndef f(row): return embed(M)\nif TRIAL: f({})",
    "a tokenizer that was tried": FAST.replace("?", "1"),
}
