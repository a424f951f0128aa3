"""Projects as in `edit_cases`, whose script sets up what the step uses only indirectly.

A worker does not run the script, so these are also run in workers.
"""

WRAPPER = """
import textwrap
@functools.cache
def get_wrapper(width): return textwrap.TextWrapper(width)
def f(row): return get_wrapper(3).fill('a b c')
"""
LAZY = """
import textwrap
_wrapper = None
def get_wrapper():
    global _wrapper
    if _wrapper is None: _wrapper = textwrap.TextWrapper()
    return _wrapper
"""

CHANGES_ROWS = {
    "an attribute of a cached library object": WRAPPER + "get_wrapper(3).width = «1¦5»",
    "the same through a variable": WRAPPER + "own = get_wrapper(3)\nown.width = «1¦5»",
    "a word that is added to a list in cached settings": """
        @functools.cache
        def settings(): return {'stop': ['a']}
        def f(row): return settings()['stop']
        settings()['stop'].append('«b¦c»')
        """,
    "an attribute that is assigned after a call has set it": """
        import collections
        @functools.cache
        def counts(): return collections.OrderedDict()
        def f(row): return counts()['n']
        counts().update(n=0)
        counts()['n'] = «1¦2»
        """,
    "words that are added to a cached set": """
        @functools.cache
        def stopwords(): return {'a'}
        def f(row): return sorted(stopwords())
        words = stopwords()
        words.update(['«b¦c»'])
        """,
    "an attribute of an object that the script loads lazily": LAZY
    + "def f(row): return get_wrapper().fill('a b c')\nget_wrapper().width = «1¦3»",
    "an attribute of an object that a module loads lazily": {
        "job.py": "import pk\npk.get_wrapper().width = «1¦3»\n"
        "def f(row): return pk.get_wrapper().fill('a b c')",
        "pk.py": LAZY,
    },
    "a library's function that is replaced": """
        import textwrap
        textwrap.shorten = lambda *a, **k: «1¦2»
        def f(row): return textwrap.shorten('a', 3)
        """,
    "a library's method that is replaced": """
        import jinja2
        jinja2.Template.render = lambda s: «1¦2»
        def f(row): return jinja2.Template('a').render()
        """,
    "the precision of decimals": """
        import decimal
        decimal.getcontext().prec = «3¦5»
        def f(row): return decimal.Decimal(1) / 3
        """,
    "an option that a call sets": """
        import pandas as pd
        pd.set_option('display.precision', «2¦4»)
        def f(row): return pd.DataFrame({'a': [1 / 3]}).to_string()
        """,
    "an option that is assigned": """
        import pandas as pd
        pd.options.display.precision = «2¦4»
        def f(row): return pd.DataFrame({'a': [1 / 3]}).to_string()
        """,
    "an option in another module of the library": """
        from PIL import Image, ImageFile
        ImageFile.LOAD_TRUNCATED_IMAGES = «False¦True»
        import io
        def f(row):
            b = io.BytesIO()
            Image.linear_gradient('L').save(b, 'jpeg')
            try:
                Image.open(io.BytesIO(b.getvalue()[:-99])).load()
                ok = 1
            except OSError:
                ok = 0
            return ok
        """,
    "an option under a condition": """
        import pandas as pd
        FINE = «False¦True»
        if FINE: pd.set_option('display.precision', 4)
        else:
            pd.set_option('display.precision', 2)
        def f(row): return pd.DataFrame({'a': [1 / 3]}).to_string()
        """,
    "an option from a table of settings": """
        import numpy as np
        CFG = {'p': «2¦4»}
        np.set_printoptions(precision=CFG['p'])
        def f(row): return str(np.array([1 / 3]))
        """,
    "a setter that is imported by name": """
        from numpy import set_printoptions, array
        set_printoptions(precision=«2¦4»)
        def f(row): return str(array([1 / 3]))
        """,
    "an option that another module sets": {
        "job.py": """
        import setup_libs, numpy as np
        def f(row): return str(np.array([1 / 3]))
        """,
        "setup_libs.py": "import numpy\nnumpy.set_printoptions(precision=«2¦4»)",
    },
    "an option that a module's function sets": {
        "job.py": """
        import util, numpy as np
        util.setup(«2¦4»)
        def f(row): return str(np.array([1 / 3]))
        """,
        "util.py": "import numpy\ndef setup(p): numpy.set_printoptions(precision=p)",
    },
    "an option that a function computes": """
        import numpy as np
        def setup(p, extra=0):
            n = p + extra
            other = time.time()
            np.set_printoptions(precision=n)
        setup(«2¦4»)
        def f(row): return str(np.array([1 / 3]))
        """,
    "an option from a function's default": """
        import numpy as np
        def setup(p=«2¦4»): np.set_printoptions(precision=p)
        if True: setup()
        def f(row): return str(np.array([1 / 3]))
        """,
    "a constructor that is added": """
        import yaml
        yaml.add_constructor('!x', lambda l, n: «1¦2», yaml.SafeLoader)
        def f(row): return yaml.safe_load('!x a')
        """,
    "an entry in a library's table": """
        import mimetypes
        mimetypes.init()
        mimetypes.types_map['.zz'] = '«a¦b»/x'
        def f(row): return mimetypes.types_map.get('.zz')
        """,
    "an item in a library's list": """
        from sklearn.feature_extraction import _stop_words
        import markdown.util
        markdown.util.BLOCK_LEVEL_ELEMENTS.append('«a¦b»')
        def f(row): return markdown.util.BLOCK_LEVEL_ELEMENTS[-1]
        """,
    "a class that a library's decorator registers": """
        import copyreg, pandas as pd
        @pd.api.extensions.register_dataframe_accessor('z')
        class Z:
            def __init__(s, d):
                pass
            def g(s): return «1¦2»
        def f(row): return pd.DataFrame().z.g()
        """,
    "attributes whose names only hold a word for logging": """
        import string
        string.logit_bias = string.catalog = string.log_probs = string.thread_id = «1¦2»
        string.random_seed = string.catalog
        def f(row): return string.logit_bias, string.random_seed, string.log_probs, string.thread_id
        """,
    "a setter that the script tries in vain": """
        import mimetypes
        try: mimetypes.add_type()
        except TypeError: pass
        mimetypes.add_type('«a¦b»/x', '.zz')
        def f(row): return mimetypes.guess_type('a.zz')
        """,
    "a name in builtins": """
        import builtins
        builtins.TONE = «1¦2»
        def f(row): return TONE
        """,
    "a cached function's object": """
        class S: v = 0
        @functools.cache
        def get(): return S()
        get().v = «1¦2»
        def f(row): return get().v
        """,
    "a cached function's dict in a module": {
        "job.py": """
        import pk
        pk.get()['v'] = «1¦2»
        def f(row): return pk.get()['v']
        """,
        "pk.py": "import functools\n@functools.cache\ndef get(): return {'v':0}",
    },
    "a cached function's object through a variable": {
        "job.py": """
        import pk
        s = pk.get()
        s.m.v = «1¦2»
        def f(row): return pk.get().m.v
        """,
        "pk.py": (
            "import functools,types\n"
            "@functools.lru_cache\n"
            "def get(): return types.SimpleNamespace(m=types.SimpleNamespace(v=0))\n"
        ),
    },
    "a module's context variable": {
        "job.py": """
        import pk
        pk.V.set(«1¦2»)
        def f(row): return pk.V.get()
        """,
        "pk.py": "import contextvars\nV=contextvars.ContextVar('v',default=0)",
    },
    "the command line": """
        def f(row): return 'after' in sys.argv
        """,
    "arguments that the class parses": """
        import argparse
        class f:
            def __init__(s):
                p = argparse.ArgumentParser()
                p.add_argument('a', nargs='?')
                s.a = p.parse_args().a
            def __call__(s, row): return s.a
        """,
    "the recursion limit": """
        sys.setrecursionlimit(«5000¦6000»)
        def g(n): return n and 1 + g(n - 1)
        def f(row): return g(«3000¦3001»)
        """,
    "the script's subclass of a module's class": {
        "job.py": """
        import pk
        class S(pk.B): v = «1¦2»
        def f(row): return pk.find().v
        """,
        "pk.py": "class B: v=0\ndef find(): return (B.__subclasses__() or [B])[0]",
    },
    "a module's sentinel": {
        "job.py": """
        from pk import M, g
        def f(row): return (g(M), «1¦2»)
        """,
        "pk.py": "M=object()\ndef g(x): return x is M",
    },
    "a module's list that the step fills": {
        "job.py": """
        from pk import L, g
        def f(row):
            L[:] = [«1¦2»]
            return g()
        """,
        "pk.py": "L=[0]\ndef g(): return L[0]",
    },
    "a table that DuckDB finds by name": """
        import duckdb, pandas as pd
        rates = pd.DataFrame({'a': [«1¦2»]})
        def f(row): return duckdb.sql('select a from rates').fetchall()
        """,
    "a variable in a query of pandas": """
        import pandas as pd
        LIM = «0¦2»
        D = pd.DataFrame({'a': [1]})
        def f(row): return len(D.query('a>@LIM'))
        """,
    "a Struct's default": """
        import msgspec
        class M(msgspec.Struct): a: int = «1¦2»
        def f(row): return M().a
        """,
    "a Struct's tag": """
        import msgspec
        class M(msgspec.Struct, tag='«a¦b»'): a: int = 1
        def f(row): return msgspec.json.encode(M())
        """,
    "an attribute of a member": """
        class E(str, enum.Enum):
            def __new__(c, v, d):
                o = str.__new__(c, v)
                o._value_ = v
                o.d = d
                return o
            A = ('a', '«x¦y»')
        def f(row): return E.A.d
        """,
    "a file that is copied to a temporary folder": {
        "job.py": """
        import shutil, tempfile
        def f(row):
            with tempfile.TemporaryDirectory() as d: return open(shutil.copy('p.txt', d)).read()
        """,
        "p.txt": "«1¦2»",
    },
    "a file in another current folder": {
        "job.py": """
        os.chdir(HERE)
        def f(row):
            with contextlib.chdir('d'):
                v = open('p.txt').read()
            return v
        """,
        "d/p.txt": "«1¦2»",
    },
    "a setting after an early return": """
        import mimetypes
        def f(row): return mimetypes.guess_type('a.zz')
        def setup(on):
            if not on:
                return
            mimetypes.add_type('a/x', '.zz')
        setup(«True¦False»)
        """,
    "a setting in a loop": """
        import mimetypes
        def f(row): return mimetypes.guess_type('a.zz')
        for kind, end in {'«a¦b»/x': '.zz'}.items():
            mimetypes.add_type(kind, end)
        """,
    "an option that a method sets": """
        import pandas as pd
        def f(row): return pd.Series([1 / 7]).to_string()
        class Pipeline:
            def __init__(self): pd.set_option('display.precision', «2¦3»)
        Pipeline()
        """,
    "an option that is reset": """
        import pandas as pd
        def f(row): return pd.Series([1 / 7]).to_string()
        pd.set_option('display.precision', 2)
        if TRIAL: pd.reset_option('display.precision')
        """,
    "an option that is a function": """
        import pandas as pd
        def f(row): return pd.Series([1 / 7]).to_string()
        pd.options.display.float_format = '{:.«2¦3»f}'.format
        """,
    "an option that is set through a variable": """
        from decimal import Decimal, getcontext
        context = getcontext()
        context.prec = «4¦5»
        def f(row): return Decimal(1) / 7
        """,
    "a cached object that a helper edits": """
        class Settings: scale = 1
        @functools.cache
        def get_settings(): return Settings()
        def f(row): return get_settings().scale
        def override(settings, scale): settings.scale = scale
        override(get_settings(), «5¦6»)
        """,
    "a cached dict that is updated": """
        @functools.cache
        def config(): return {'scale': 1}
        config().update(scale=«5¦6»)
        def f(row): return config()['scale']
        """,
    "an option that a library keeps by thread": """
        import sklearn
        from sklearn.preprocessing import StandardScaler
        sklearn.set_config(transform_output='«default¦pandas»')
        def f(row):
            return type(StandardScaler().fit_transform([[1], [2]])).__name__
        """,
    "NumPy's way with errors": """
        import numpy as np
        np.seterr(divide='«ignore¦raise»')
        def f(row): return np.geterr()
        """,
}
LEAVES_ROWS = {
    "a copy of a cached object": WRAPPER
    + "import copy\nown = get_wrapper(3)\nown = copy.copy(own)\nown.width = «1¦5»",
    "a cached object that the step does not ask for": WRAPPER + "get_wrapper(4).width = «1¦5»",
    "a trial of a cached library object": WRAPPER + "«¦get_wrapper(3).fill('a')»",
    "the rest of what a setup function is given": """
        import mimetypes
        def f(row): return mimetypes.guess_type('a.zz')
        def setup(config): mimetypes.add_type(config['kind'], '.zz')
        CONFIG = {'kind': 'a/x', 'started': time.time()}
        setup(CONFIG)
        """,
    "a cached object that a trial has made": """
        class Settings: scale = 1
        @functools.cache
        def get_settings(): return Settings()
        def f(row): return get_settings().scale
        if TRIAL: f({'index': 0})
        """,
    "an option of a library that the step does not use": """
        import pandas as pd
        pd.set_option('display.width', «80¦90»)
        def f(row): return 1
        """,
    "a library's key": """
        import openai
        openai.api_key = 'sk-«q8Zr2mXv7Lp4Tn9Wc3Yb6Hd1¦k5Jf9sQa2Ue7Rg4Vx8Nm3Cz6»'
        def f(row): return openai.base_url
        """,
    "a library's timeout": """
        import openai
        openai.timeout = «10¦20»
        openai.max_retries = «1¦2»
        def f(row): return openai.base_url
        """,
    "a library's logging and threads": """
        import string, string as log
        log.level = string.io_thread_count = «1¦2»
        string.log = string.LOG_LEVEL = string.numThreads = string.set_verbose = «1¦2»
        def f(row): return string.digits
        """,
    "a seed that differs each time": """
        import numpy as np
        np.random.seed(int(time.time()))
        def f(row): return np.ones(1).tolist()
        """,
    "another line in a function that sets an option": """
        import numpy as np
        def setup(p):
            print(«1¦2»)
            np.set_printoptions(precision=p)
        setup(2)
        def f(row): return str(np.array([1 / 3]))
        """,
    "an option in a function that is not called": """
        import numpy as np
        def show(): np.set_printoptions(precision=«2¦4»)
        def f(row): return str(np.array([1 / 3]))
        """,
    "an option that the step sets, after a trial": """
        import numpy as np
        def f(row):
            np.core_flag = 1
            return 1
        if TRIAL: f({'index': 0})
        """,
    "a worker's first temporary file": """
        import tempfile
        def f(row):
            with tempfile.NamedTemporaryFile('w+') as h:
                h.write('a')
                h.seek(0)
                v = h.read()
            return v
        """,
    "an empty temporary folder": """
        import tempfile
        TMP = Path(tempfile.mkdtemp())
        def f(row):
            p = TMP / f"{row['index']}.txt"
            p.write_text('a')
            return p.read_text()
        """,
    "an empty TemporaryDirectory": """
        import tempfile
        TMP = tempfile.TemporaryDirectory()
        def f(row):
            p = Path(TMP.name) / 'a.txt'
            p.write_text('a')
            return p.read_text()
        """,
    "a variable that is named like a table": """
        items = [«1¦2»]
        db = sqlite3.connect(':memory:', check_same_thread=False)
        db.execute('create table items(a)')
        def f(row): return db.execute('select a from items').fetchall()
        """,
}
