"""Steps that keep something between calls. Each module defines `f`, for rows with a `text`."""

HEAD = """
import asyncio, collections, dataclasses, functools, hashlib, html.parser, itertools, logging, time
def model(text, client=None): return text.upper()
"""

CARRIED = {
    "a set of seen texts": """
seen = set()
def f(row):
    if row["text"] in seen:
        return []
    seen.add(row["text"])
    return {}
""",
    "a helper that says whether a text is new": """
HASHES = set()
def is_new(text):
    key = hashlib.md5(text.encode()).hexdigest()
    if key in HASHES:
        return False
    HASHES.add(key)
    return True
def f(row):
    return [row] if is_new(row["text"]) else []
""",
    "a flag for duplicates": """
seen = []
def f(row):
    row["again"] = row["text"] in seen
    seen.append(row["text"])
    return row
""",
    "a dict of first rows": """
first = {}
def f(row):
    if row["text"] not in first:
        first[row["text"]] = row["n"]
    return {"first": first[row["text"]]}
""",
    "a set in a class": """
class f:
    def __init__(self):
        self.seen = set()
    def __call__(self, row):
        if row["text"] not in self.seen:
            self.seen.add(row["text"])
            yield {}
""",
    "a set in an object that the class builds": """
class Filter:
    def __init__(self):
        self.keys = set()
    def admits(self, key):
        known = key in self.keys
        self.keys.add(key)
        return not known
class f:
    def __init__(self):
        self.filter = Filter()
    def __call__(self, row):
        return [{}] if self.filter.admits(row["text"]) else []
""",
    "a set in an instance": """
@dataclasses.dataclass
class Dedup:
    seen: set = dataclasses.field(default_factory=set)
    def keep(self, row):
        if row["text"] in self.seen:
            return []
        self.seen.add(row["text"])
        return {}
f = Dedup().keep
""",
    "a set in a closure": """
def make():
    seen = set()
    def keep(row):
        if row["text"] in seen:
            return []
        seen.add(row["text"])
        return {}
    return keep
f = make()
""",
    "a set as a default": """
def f(row, seen=set()):
    is_new = row["text"] not in seen
    seen.add(row["text"])
    return {"new": is_new}
""",
    "a set that is given and used up": """
def check(row, uniques):
    if row["text"] in uniques:
        uniques.remove(row["text"])
        return {}
    return []
f = functools.partial(check, uniques={"a", "b", "c"})
""",
    "a set in an async function": """
seen = set()
async def f(row):
    await asyncio.sleep(0.002 * (row["n"] % 2))
    if row["text"] in seen:
        return []
    seen.add(row["text"])
    return {}
""",
    "a set that is updated with what was new": """
seen = set()
def f(row):
    new = [word for word in (row["text"], "z") if word not in seen]
    seen.update(new)
    return [{"word": word} for word in new]
""",
    "a generator that returns early": """
seen = set()
def f(row):
    if row["text"] in seen:
        return
    seen.add(row["text"])
    yield {}
""",
    "a list that is searched for near duplicates": """
kept = []
def f(row):
    if any(abs(ord(row["text"]) - other) < 2 for other in kept):
        return []
    kept.append(ord(row["text"]))
    return {}
""",
    "an offset": """
offset = 0
def f(row):
    global offset
    start = offset
    offset = start + 2
    return {"start": start}
""",
    "a running number": """
count = 0
def f(row):
    global count
    count += 1
    return {"id": f"row-{count}"}
""",
    "ids from itertools": """
ids = itertools.count()
def f(row):
    return [{"id": next(ids), "part": part} for part in range(2)]
""",
    "ids in a lambda": """
ids = itertools.count(1)
f = lambda row: {"id": next(ids)}
""",
    "a vocabulary": """
vocabulary = {}
def f(row):
    return {"label": vocabulary.setdefault(row["text"], len(vocabulary))}
""",
    "a cap for each value": """
counts = collections.Counter()
def f(row):
    counts[row["text"]] += 1
    return [] if counts[row["text"]] > 2 else {}
""",
    "a buffer for packing": """
buffer = []
def f(row):
    buffer.extend([row["n"]] * 2)
    packed = []
    while len(buffer) >= 3:
        packed.append({"ids": buffer[:3]})
        del buffer[:3]
    return packed
""",
}

NOT_CARRIED = {
    "a cache": """
cache = {}
def f(row):
    if row["text"] not in cache:
        cache[row["text"]] = model(row["text"])
    return {"v": cache[row["text"]]}
""",
    "a cache that also keeps failures": """
cache = {}
def f(row):
    if row["text"] in cache:
        return {"v": cache[row["text"]]}
    try:
        reply = model(row["text"])
        cache[row["text"]] = reply
    except OSError:
        cache[row["text"]] = None
    return {"v": cache[row["text"]]}
""",
    "a warning that is given once": """
warned = set()
def f(row):
    if row["text"] not in warned:
        warned.add(row["text"])
        logging.debug(row["text"])
    return {"v": model(row["text"])}
""",
    "a download that is made once": """
done = set()
def ensure(name):
    if name in done:
        return name
    done.add(name)
    return name
def f(row):
    return {"v": model(ensure(row["text"]))}
""",
    "a count for the log": """
stats = {"rows": 0, "prefix": "x"}
def f(row):
    stats["rows"] += 1
    if stats["rows"] % 5 == 0:
        print(stats["rows"])
    return {"v": stats["prefix"] + row["text"]}
""",
    "a count that ends the run": """
spent = 0.0
def f(row):
    global spent
    spent += 0.01
    if spent > 100:
        raise RuntimeError("too much")
    return {"v": model(row["text"])}
""",
    "clients in turn": """
CLIENTS, turn = ["a", "b"], itertools.count()
def f(row):
    client = CLIENTS[next(turn) % 2]
    return {"v": model(row["text"], client)}
""",
    "a tracker of usage": """
class Usage:
    def __init__(self):
        self.tokens = 0
    def track(self, reply):
        self.tokens += len(reply)
        return reply
usage = Usage()
def f(row):
    return {"v": usage.track(model(row["text"]))}
""",
    "a set for one row": """
def f(row):
    seen, kept = set(), []
    for letter in row["text"] * 2:
        if letter not in seen:
            seen.add(letter)
            kept.append(letter)
    return {"v": kept}
""",
    "an object for one row": """
class Tags(html.parser.HTMLParser):
    count = 0
    def handle_starttag(self, tag, attributes):
        self.count += 1
    def total(self, text):
        self.feed(text)
        return self.count
def f(row):
    return {"v": Tags().total("<b>" + row["text"])}
""",
    "an attribute that each call resets": """
class f:
    def __call__(self, row):
        self.length = 0
        for _ in row["text"]:
            self.length += 1
        return {"v": self.length}
""",
    "a table that the first call fills": """
ids = {}
def f(row):
    if not ids:
        for letter in "abcd":
            ids[letter] = len(ids)
    return {"v": ids[row["text"]]}
""",
    "a vocabulary that is fitted before the run": """
class Encoder:
    def __init__(self):
        self.ids = {}
    def fit(self, words):
        for word in words:
            self.ids.setdefault(word, len(self.ids))
        return self
    def __call__(self, row):
        return {"v": self.ids[row["text"]]}
f = Encoder().fit("abcd")
""",
    "a total that is named like a field of the reply": """
@dataclasses.dataclass
class Reply:
    tokens: int
tokens = 0
def f(row):
    global tokens
    reply = Reply(len(row["text"]))
    tokens += reply.tokens
    return {"v": reply.tokens}
""",
    "a parameter that is counted down": """
def ask(text, retries=3):
    while retries > 0:
        try:
            return model(text)
        except OSError:
            retries -= 1
    return []
def f(row):
    return {"v": ask(row["text"])}
""",
    "sessions in turn": """
SESSIONS, turn = [{"a": 1}, {"a": 1}], 0
def f(row):
    global turn
    turn += 1
    return {"v": SESSIONS[turn % 2].get(row["text"], 0)}
""",
    "a set of keys that are known to fail": """
dead = set()
def f(row):
    if row["text"] in dead:
        return {"v": ""}
    if row["text"] == "a":
        dead.add(row["text"])
        return {"v": ""}
    return {"v": model(row["text"])}
""",
    "a rate limiter": """
class Bucket:
    def __init__(self):
        self.tokens = 1000
    def take(self):
        while True:
            if self.tokens >= 1:
                self.tokens -= 1
                return
            time.sleep(1)
bucket = Bucket()
def f(row):
    bucket.take()
    return {"v": model(row["text"])}
""",
}
