"""Projects as in `edit_cases`, in which no call is seen to open the file or read the value that counts."""

from edit_cases import KEY, NATIVE, RATES

TRIED = "\nf({'index': 0})"
TEMPLATE = """
import jinja2
ENV = jinja2.Environment(loader=jinja2.FileSystemLoader('.'))
def f(row): return ENV.get_template('p.j2').render()"""
CACHED = (
    "@functools.cache\ndef load(name): return open(f'{}').read()\ndef f(row): return load('ask')"
)
HISTORY = """
class Model:
    def __init__(self): self.history = []
    def ask(self, text):
        self.history.append({'at': time.time(), 'text': text})
        return %s
M = Model()
M.ask('«a¦b»')
def f(row): return M.ask('q')"""
METHODS = """
import tenacity
class Job:
    STYLE = 'a'
    def __init__(self, model, pattern): self.model, self.pattern, self.calls = model, pattern, 0
    @property
    def title(self): return self.prefix()
    def prefix(self): return %s
    @tenacity.retry
    def ask(self, row):
        self.calls += 1
        return %s
    def parse(self, text): return text + %s
    def cost(self): return self.calls * 2
JOB = Job(%s)
f = JOB.ask
"""
SAME, EDITED = "'a'", "'«a¦b»'"
PROMPTS = """
def load(name): return (HERE / 'prompts' / f'{name}.txt').read_text()
def f(row): return load('ask')"""
POLARS = """
import polars
«¦# A comment.
»PLUS = polars.col('n').map_elements(lambda n: n + %s, return_dtype=polars.Int64)
def f(row): return polars.DataFrame({'n': [1]}).select(PLUS).item()"""

IN_MEMORY = """
import csv
db = sqlite3.connect(':memory:', check_same_thread=False)
db.execute('create table t (v)')
%s
def f(row): return db.execute('select * from t').fetchall()"""
TWO_PROMPTS = {"prompts/ask.j2": "Ask", "prompts/judge.j2": "«Judge¦Rate»"}
JINJA = (
    "import jinja2\nENV = jinja2.Environment(loader=jinja2.FileSystemLoader(HERE / 'prompts'))\n"
)
STEP = "from prefect_chunks import step\n@step(%s)\ndef ask(row, n=0): return n\nf = ask"

CHANGES_ROWS = {
    "the order of an enum's members": """
        class Label(enum.Enum):
            «NO = 'no'; YES = 'yes'¦YES = 'yes'; NO = 'no'»
        def f(row): return [label.value for label in Label]
        """,
    "a line break in a docstring": "def rules():\n 'Be brief.« ¦\\n»Be kind.'\n"
    "def f(row): return rules.__doc__",
    "a class's __version__": "class f:\n __version__ = '«1¦2»'\n"
    " def __call__(self, row): return self.__version__",
    "a label that starts like a token": "KIND = 'Bearer «bonds¦shares»'\ndef f(row): return KIND",
    "the arguments in @step": STEP % "fn_kwargs={'n': «1¦2»}",
    "what a retry gives when it gives up": """
        import tenacity
        @tenacity.retry(stop=tenacity.stop_after_attempt(1), retry_error_callback=lambda _: «1¦2»)
        def ask(): raise OSError
        def f(row): return ask()
        """,
    "a database in memory that a cursor fills": {
        "job.py": IN_MEMORY
        % "cursor = db.cursor()\ncursor.executemany('insert into t values (?)', csv.reader(open('t.csv')))",
        "t.csv": "«a¦b»\nc\n",
    },
    "a database in memory that a loop fills": {
        "job.py": IN_MEMORY
        % "for name in 'ab':\n db.execute('insert into t values (?)', [open(f't/{name}.txt').read()])",
        "t/a.txt": "«a¦b»",
        "t/b.txt": "c",
    },
    "a condition in the loop that fills a database in memory": IN_MEMORY
    % "LEAST = «1¦2»\nfor v in range(3):\n if v >= LEAST: db.execute('insert into t values (?)', [v])",
    "a print that is captured": """
        import io
        def tool(): print('«a¦b»')
        def f(row):
            with contextlib.redirect_stdout(text := io.StringIO()): tool()
            return text.getvalue()
        """,
    "a log line that takes an item": """
        def f(row):
            items = iter('ab')
            «pass¦logging.info(next(items))»
            return next(items)
        """,
    "an engine in memory": """
        import sqlalchemy as sa
        shared = {'check_same_thread': False}
        engine = sa.create_engine('sqlite:///:memory:', poolclass=sa.StaticPool, connect_args=shared)
        with engine.begin() as db:
            db.execute(sa.text('create table t as select «1¦2»'))
        def f(row):
            with engine.connect() as db: return db.execute(sa.text('select * from t')).scalar()
        """,
    "a native read beside the script": {
        "job.py": NATIVE + "def f(row): return rate(Path(__file__).with_name('t.csv'))",
        "t.csv": RATES,
    },
    "a native read some folders above a module": {
        "job.py": "from app.rates.lookup import get\ndef f(row): return get()",
        "app/rates/lookup.py": "from pathlib import Path\n"
        + NATIVE
        + "def get(): return rate(Path(__file__).resolve().parents[1] / 'assets' / 't.csv')",
        "app/assets/t.csv": RATES,
    },
    "the import of a file that is loaded by a computed path": {
        "job.py": "import runpy\ndef f(row): return runpy.run_path(f'graders/{len(row)}.py')['K']",
        "graders/1.py": "from limits import K",
        "graders/0.py": "from limits import K",
        "limits.py": "K = «1¦22»",
    },
    "a function that pydoc locates": {
        "job.py": "import pydoc\ndef f(row): return pydoc.locate('TOOLS.ask'.lower())()",
        "tools.py": "def ask(): return «1¦22»",
    },
    "a variable that a template file takes from the environment": {
        "job.py": "import string\n"
        "def f(row): return string.Template(open('p.txt').read()).substitute({**os.environ})",
        "p.txt": "Be $TONE",
        "$TONE": "«dry¦kind»",
    },
    "a variable that only ends like a number of threads": {
        "job.py": "def f(row): return os.environ['MAX_EMAIL_THREADS']",
        "$MAX_EMAIL_THREADS": "«1¦2»",
    },
    "the time zone": {
        "job.py": "import datetime\ntime.tzset()\ndef f(row): return datetime.datetime.fromtimestamp(0)",
        "$TZ": "«UTC0¦JST-9»",
    },
    "a template that the loader had cached": {
        "job.py": JINJA
        + "def f(row): return ENV.get_template('JUDGE.J2'.lower()).render()"
        + TRIED,
        **TWO_PROMPTS,
    },
    "a template that is preferred once it is there": {
        "job.py": JINJA
        + "def f(row): return ENV.select_template(['FR.J2'.lower(), 'ask.j2']).render()",
        "prompts/ask.j2": "Ask",
        "prompts/«other¦fr».j2": "Demande",
    },
    "a table with a computed name beside one that Python opens": {
        "job.py": NATIVE + "def f(row): return open('t/a.csv').read(), rate(f't/{len(row)}.csv')",
        "t/a.csv": "a",
        "t/1.csv": RATES,
    },
    "a helper that only __init__ calls": """
        import mimetypes
        class Job:
            def __init__(self): self.prepare()
            def prepare(self): mimetypes.add_type('text/«a¦b»', '.xyz')
            def ask(self, row): return mimetypes.guess_type('a.xyz')
        f = Job().ask
        """,
    "a prompt that a trial has cached, beside one that the run opens": {
        "job.py": CACHED.format("p/{name}.txt").replace("'ask'", "chr(97 + row['index'])") + TRIED,
        "p/a.txt": "«a¦b»",
        "p/b.txt": "b",
    },
    "a file of which only the size is asked, beside one that is opened": {
        "job.py": "def f(row):\n    path = Path('p') / f'{chr(97 + row[\"index\"])}.txt'\n"
        "    return path.read_text() if path.stat().st_size else ''",
        "p/a.txt": "«¦a»",
        "p/b.txt": "b",
    },
    "a setting of what a cached property holds": """
        import textwrap
        class Job:
            @functools.cached_property
            def model(self): return textwrap.TextWrapper()
            def __call__(self, row): return self.model.fill('a b c')
        f = Job()
        f.model.width = «1¦3»
        """,
    "a choice of the list to add to": """
        LEAST = «0¦1»
        def f(row):
            kept, dropped = [], []
            bucket = dropped if LEAST else kept
            bucket.append(1)
            return kept
        """,
    "text that is printed into a buffer": """
        import contextlib, io
        HEADER = '«a¦b»'
        def f(row):
            buffer = io.StringIO()
            with contextlib.redirect_stdout(buffer): print(HEADER)
            return buffer.getvalue()
        """,
    "the test by which tenacity asks again": """
        import tenacity
        def is_short(n): return n < «2¦3»
        again = tenacity.retry(retry=tenacity.retry_if_result(is_short))
        @again
        def ask(tries): return next(tries)
        def f(row): return ask(iter(range(9)))
        """,
    "tenacity's answer when all attempts fail": """
        import tenacity
        ONCE = tenacity.Retrying(stop=tenacity.stop_after_attempt(1))
        ONCE.retry_error_callback = lambda state: '«a¦b»'
        def f(row): return ONCE(int, 'x')
        """,
    "the models in an object's queue": """
        import queue
        class Pool:
            def __init__(self, model):
                self.free = queue.Queue()
                self.free.put(model)
            def __call__(self, row): return self.free.queue[0]
        f = Pool(«1¦2»)
        """,
    "a new log among those that are the input": {
        "job.py": "import glob\ndef f(row): return len(glob.glob('logs/*.log'))",
        "logs/a.log": "a",
        "logs/«a¦b».log": "a",
    },
    "a log that a query reads": {
        "job.py": "import duckdb\n"
        "def f(row): return duckdb.sql(\"select content from read_text('a.log')\").fetchall()",
        "a.log": "«a¦b»",
    },
    "a table for a function whose name holds `write_`": {
        "job.py": NATIVE + "def rewrite_with(path): return rate(path)\n"
        "def f(row): return rewrite_with(f't/{len(row)}.csv')",
        "t/1.csv": RATES,
    },
    "the database in a connection string": """
        CONNECTION_STRING = 'sqlite:///«a¦b»'
        def f(row): return CONNECTION_STRING
        """,
    "a number under a secret's name": {
        "job.py": "def f(row): return os.environ['MAX_TOKEN']",
        "$MAX_TOKEN": "«256¦512»",
    },
    "settings that only mention a private key": {
        "job.py": "def f(row): return open('patterns.yaml').read()",
        "patterns.yaml": "pem: '-----BEGIN RSA PRIVATE KEY-----'\nname: «a¦b»",
    },
    "the secret by which rows are hashed": """
        import hmac
        HASH_SECRET = b'pepper-«2025¦2026»!'
        def f(row): return hmac.digest(HASH_SECRET, b'a', 'sha256').hex()
        """,
    "the same from the environment": {
        "job.py": "EXTRA = os.environ['HASH_SECRET']\ndef f(row): return EXTRA[-5:]",
        "$HASH_SECRET": "pepper-«2025¦2026»!",
    },
    "a function in an expression of polars": POLARS % "«1¦2»",
    "a local variable that only a query reads": """
        import pandas
        LEAST = «1¦2»
        def f(row):
            least = LEAST
            return len(pandas.DataFrame({'n': [1, 2]}).query('n >= @least'))
        """,
    "a local variable that only vars() reads": """
        TONE = '«a¦b»'
        def f(row):
            tone = TONE
            return '{tone}'.format(**vars())
        """,
    "a limit that only a method named like a logger's depends on": """
        LEAST = «0¦1»
        class Report(list):
            def error(self, text): self.append(text)
        def f(row):
            report = Report()
            if LEAST > 0: report.error('short')
            return len(report)
        """,
    "a pattern that finds keys": """
        import re
        PATTERNS = {'api_key': 'sk-[a-z]«{2}¦+»'}
        def f(row): return re.sub(PATTERNS['api_key'], '', 'sk-abcd')
        """,
    "an optional setting that is added": """
        CONFIG = {«¦'suffix': 'b'»}
        def f(row): return CONFIG.get('suffix', 'a')
        """,
    "the prompt that a shared helper loads": {"job.py": PROMPTS, "prompts/ask.txt": "«a¦b»"},
    "a method that the step's method reaches": METHODS % (EDITED, "self.title", SAME, "1, 2"),
    "an attribute that the step's method reads": METHODS % (SAME, "self.model", SAME, "«1¦2», 2"),
    "a method that is found by name": METHODS
    % (SAME, "getattr(self, 'parse')('')", EDITED, "1, 2"),
    "a method that is reached through a variable": METHODS
    % (SAME, "JOB.parse('')", EDITED, "1, 2"),
    "a method that is reached through the class": METHODS
    % (SAME, "self.__class__.parse(0, '')", EDITED, "1, 2"),
    "a method of an object that is held by its attribute": METHODS
    % (SAME, "self.model[0].parse('')", EDITED, "[Job(1, 2)], 2"),
    "what a template includes through another, after a trial": {
        "job.py": TEMPLATE + TRIED,
        "p.j2": "{% include 'q.j2' %}",
        "q.j2": "{% include 'r.txt' %}",
        "r.txt": "«a¦b»",
    },
    "a prompt with a computed name, after a trial": {
        "job.py": CACHED.format("{name}_prompt.txt") + TRIED,
        "ask_prompt.txt": "«a¦b»",
    },
    "a prompt with a computed stem, after a trial": {
        "job.py": CACHED.format("{name}.txt") + TRIED,
        "ask.txt": "«a¦b»",
    },
    "a table with a computed name": {
        "job.py": NATIVE + "def f(row): return pyarrow.csv.read_csv(f'r_{len(row)}.csv')[0][0]",
        "r_1.csv": RATES,
    },
    "a table whose folder and name are two settings": {
        "job.py": NATIVE + "def f(row): return rate(Path(*json.load(open('c.json')).values()))",
        "c.json": '{"folder": "tables", "file": "rates.csv"}',
        "tables/rates.csv": RATES,
    },
    "a table that a file of SQL names": {
        "job.py": "import duckdb\ndef f(row): return duckdb.sql(open('q.sql').read()).fetchall()",
        "q.sql": "select * from 'tables/rates.csv'",
        "tables/rates.csv": RATES,
    },
    "a file that is named in the project's hidden cache": {
        "job.py": "def f(row): return open('.cache/terms.txt').read()",
        ".cache/terms.txt": "«a¦b»",
    },
    "a cached property that the script sets": """
        class Asker:
            @functools.cached_property
            def prompt(self): return 'default'
            def __call__(self, row): return self.prompt
        f = Asker()
        f.prompt = '«a¦b»'
        """,
    "a cached property that a method sets": """
        class Asker:
            def use(self, prompt): self.prompt = prompt
            @functools.cached_property
            def prompt(self): return 'default'
            def __call__(self, row): return self.prompt
        f = Asker()
        f.use('«a¦b»')
        """,
    "a field that is set to its default": """
        import pydantic
        class Options(pydantic.BaseModel): top_p: float = 1.0
        OPTIONS = Options(«¦top_p=1.0»)
        def f(row): return OPTIONS.model_dump(exclude_unset=True)
        """,
    "a comment in source that the prompt quotes": {
        "job.py": "import inspect, pk\ndef f(row): return inspect.getsource(pk.Reply)",
        "pk.py": "class Reply:\n    score: int  # 1 to «5¦10»",
    },
    "a tokenizer's token in the environment": {
        "job.py": "def f(row): return os.environ['EOS_TOKEN']",
        "$EOS_TOKEN": "«endoftext¦endofturn»",
    },
    "a history that the step reads": HISTORY % "self.history[0]['text']",
}
LEAVES_ROWS = {
    "the concurrency and retries in @step": STEP % "concurrency=«2¦3, retries=3»",
    "a query for the input, on the step's own connection": """
        db = sqlite3.connect('empty.db', check_same_thread=False)
        cursor = db.cursor()
        cursor.execute('select 1 limit ?', [«3¦4»])
        def f(row): return db.execute('select 1').fetchall()
        """,
    "lines that log, print or sleep, and a variable's hint": """
        logger = logging.getLogger(__name__)
        def f(row):
            n«¦: int» = row['index']
            «logger.info('one')¦logger.debug(f'two {len(str(n))}'); time.sleep(0.001)»
            try: int('a')
            except ValueError: «pass¦print('no number', n)»
            return n
        """,
    "the timeout of an object that has no address": """
        import requests
        SESSION = requests.Session()
        SESSION.mount('http://', requests.adapters.HTTPAdapter(max_retries=«3¦6», pool_maxsize=«5¦50»))
        def f(row): return len(SESSION.adapters)
        """,
    "a name in @step": STEP % "«¦name='generate'»",
    "the attempts of a retry": """
        import tenacity
        @tenacity.retry(stop=tenacity.stop_after_attempt(«3¦6»), wait=tenacity.wait_fixed(«1¦2»))
        def f(row): return 1
        """,
    "another step's template": {
        "job.py": JINJA + "def f(row): return ENV.get_template('ask.j2').render()",
        **TWO_PROMPTS,
    },
    "another step's template, beside one that is loaded at the top": {
        "job.py": JINJA + "ASK = ENV.get_template('ask.j2')\ndef f(row): return ASK.render()",
        **TWO_PROMPTS,
    },
    "another step's prompt, which the same cached function loads": {
        "job.py": CACHED.format("prompts/{name}.j2"),
        **TWO_PROMPTS,
    },
    "a module beside a package's resource": {
        "job.py": "import importlib.resources\n"
        "def f(row): return importlib.resources.files('app').joinpath('ask.txt').read_text()",
        "app/__init__.py": "",
        "app/ask.txt": "Ask",
        "app/parse.py": "LIMIT = «1¦2»",
    },
    "a key inside a header": {
        "job.py": "HEADERS = {'X-Auth': 'Token ' + os.environ['VENDOR_API_KEY']}\n"
        "def f(row): return len(HEADERS)",
        "$VENDOR_API_KEY": KEY,
    },
    "a database's address that has the project's path": """
        import sqlalchemy
        engine = sqlalchemy.create_engine(f'sqlite:///{HERE}/absent.db')
        def f(row): return engine.name
        """,
    "a comment above an expression of polars": POLARS % "1",
    "another prompt that a shared helper could load": {
        "job.py": PROMPTS,
        "prompts/ask.txt": "a",
        "prompts/judge.txt": "«a¦b»",
    },
    "another setting beside an optional one that is absent": """
        CONFIG = {'limit': «1¦2»}
        def f(row): return CONFIG.get('suffix', 'a')
        """,
    "a folder that is named like a label, a choice or a logger": {
        "job.py": "import logging\ndef f(row):\n    logging.getLogger('docs').debug(1)\n"
        "    return {'source': 'docs'}, row['index'] == 'docs'",
        "docs/a.md": "«a¦b»",
    },
    "another method of the step's class": METHODS
    % (SAME, "self.title, self.STYLE", EDITED, "1, 2"),
    "an attribute that only another method reads": METHODS % (SAME, "self.model", SAME, "1, «2¦3»"),
    "a count of calls that a report reads": METHODS % (SAME, "1", SAME, "1, 2") + "«¦f({})»",
    "a history that the step only adds to": HISTORY % "text",
    "another file with the extension of a computed name": {
        "job.py": CACHED.format("{name}.txt"),
        "ask.txt": "a",
        "notes.txt": "«a¦b»",
    },
    "a new file among those that rows open by a computed name": {
        "job.py": "def f(row): return open(f'note_{row[\"index\"]}.txt').read()",
        "note_0.txt": "a",
        "note_1.txt": "b",
        "note_«1¦77».txt": "b",
    },
    "a computed name that is only returned": {
        "job.py": "def f(row): return f'page_{row[\"index\"]}.html'",
        "page_77.html": "«a¦b»",
    },
    "a report in the output folder that settings name": {
        "job.py": "def f(row): return json.load(open('c.json'))['model']",
        "c.json": '{"model": "m", "output_dir": "results", "report": "report.json"}',
        "results/report.json": "«1¦2»",
    },
    "outputs with computed names in the current folder": """
        def f(row):
            Path(f"out_{row['index']}.txt").write_text(str(time.time()))
            return 1
        """,
    "a hidden cache that the step fills": """
        def f(row):
            os.makedirs('.cache', exist_ok=True)
            seen = open('.cache/seen.txt').read() if os.path.exists('.cache/seen.txt') else ''
            Path('.cache/seen.txt').write_text(seen + 'x')
            return 1
        """,
    "a cached property that a trial fills, named like another class's attribute": """
        class Other:
            def __init__(self): self.prompt = 1
        class Asker:
            @functools.cached_property
            def prompt(self): return 'default'
            def __call__(self, row): return self.prompt
        f = Asker()
        if TRIAL: f({'index': 0})
        """,
    "the times of a grid search": """
        from sklearn.linear_model import Ridge
        from sklearn.model_selection import GridSearchCV
        M = GridSearchCV(Ridge(), {'alpha': [1, 2]}, cv=2).fit([[n] for n in range(8)], range(8))
        def f(row): return float(M.predict([[1]])[0])
        """,
}
