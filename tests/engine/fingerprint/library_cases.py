"""Projects as in `edit_cases`, with the objects of libraries that pipelines for language models use."""

MESSAGE = "from langchain_core.messages import SystemMessage\n"
SPLITTER = """
from llama_index.core.node_parser import TokenTextSplitter
SPLITTER = TokenTextSplitter(chunk_size=3, chunk_overlap=0, tokenizer=%s)
def f(row): return SPLITTER.split_text('antidisestablishmentarianism is a b c d e f')"""

CHANGES_ROWS = {
    "the text of a message": MESSAGE + "M = SystemMessage('«a¦b»')\ndef f(row): return M.content",
    "an id that the script gives": MESSAGE
    + "M = SystemMessage('a', id='«a¦b»' * 32)\ndef f(row): return M.id",
    "a variable that a config refers to": {
        "job.py": "from omegaconf import OmegaConf\nCONFIG = OmegaConf.load('config.yaml')\n"
        "def f(row): return CONFIG.model",
        "config.yaml": "model: ${oc.env:WANTED,small}",
        "$WANTED": "«small¦large»",
    },
    "a splitter's tokenizer, which its own pickle drops": SPLITTER
    % "lambda text: «text.split()¦text.split() * 2»",
}
LEAVES_ROWS = {
    "a message with a random id": MESSAGE + "M = SystemMessage('a')\ndef f(row): return M.content",
    "an agent with a schema for its output": """
        import pydantic, pydantic_ai
        class Reply(pydantic.BaseModel):
            text: str
        AGENT = pydantic_ai.Agent('test', output_type=Reply)
        def f(row): return AGENT.name
        """,
    "a splitter that workers get as it is": SPLITTER % "str.split",
    "a parser with a field that its own pickle deletes": """
        from llama_index.core.node_parser import SentenceWindowNodeParser
        PARSER = SentenceWindowNodeParser.from_defaults(sentence_splitter=lambda t: t.split('.'))
        def f(row): return PARSER.sentence_splitter('a.b')
        """,
}
