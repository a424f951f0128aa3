"""Examples for retrieval-augmented fine-tuning (RAFT), from a folder of documents.

    export OPENAI_API_KEY=...  # and OPENAI_BASE_URL for a server such as vLLM
    python examples/raft.py docs/ train.jsonl --model gpt-4o-mini --budget 5

A model asks questions about each passage, answers each from that passage among distractors, and
judges the answer. The good ones become chat-format JSON Lines. Run it again after any edit: only the
requests that now differ are sent. --batch halves the price.
"""

import argparse
import hashlib
import heapq
import re
from functools import partial
from typing import Literal

from pydantic import BaseModel

from prefect_chunks import chat, map_chunks, step

PASSAGE_WORDS, DISTRACTORS = 120, 3
ASK = "Write two questions that this passage answers. Each must make sense without it."
ANSWER = (
    "Answer from the documents. Reason first, and quote what you rely on between ##begin_quote## and "
    "##end_quote##. End with <ANSWER>: and the answer."
)
JUDGE = "Score from 1 to 5 how correct the answer is, and how well the passage supports it."


class Questions(BaseModel):
    questions: list[str]


class Verdict(BaseModel):
    reason: str
    score: Literal[1, 2, 3, 4, 5]


def turns(system, user):
    return [{"role": "system", "content": system}, {"role": "user", "content": user}]


def split(document):
    """A passage for each paragraph, so that an edit moves no boundary outside its own."""
    for paragraph in re.split(r"\n\s*\n", document["text"]):
        words = paragraph.split()
        for number, start in enumerate(range(0, len(words), PASSAGE_WORDS)):
            if len(own := words[start : start + PASSAGE_WORDS]) >= 8 or number:
                yield {"passage": " ".join(own)}


def prompt_for_questions(row):
    return {"messages": turns(ASK, row["passage"])}


def each_question(row):
    return [{"question": text} for text in row["asked"]["questions"]]


def rank(question, text):
    return hashlib.blake2b(f"{question}\n{text}".encode(), digest_size=8).digest()


def prompt_for_answer(row, corpus):
    """Distractors are the passages that hash lowest with the question.

    A random sample would change for every question once the corpus grew. This way a new or edited
    passage changes only the few prompts that it enters or leaves.
    """
    order, passage = partial(rank, row["question"]), row["passage"]
    others = heapq.nsmallest(DISTRACTORS, (text for text in corpus if text != passage), key=order)
    shuffled = sorted([passage, *others], key=lambda text: order(text)[::-1])
    documents = "".join(f"<DOCUMENT>{text}</DOCUMENT>\n" for text in shuffled)
    return {"messages": turns(ANSWER, documents + row["question"])}


def prompt_for_judge(row):
    case = f"Passage: {row['passage']}\nQuestion: {row['question']}\nAnswer: {row['reasoning']}"
    return {"case": turns(JUDGE, case)}


def to_example(row, threshold):
    reasoning, marker, answer = row["reasoning"].rpartition("<ANSWER>:")
    if not marker or row["verdict"]["score"] < threshold:
        return []
    content = f"{reasoning.strip()}\n<ANSWER>: {answer.strip()}"
    return {"messages": [*row["messages"], {"role": "assistant", "content": content}]}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("documents")
    parser.add_argument("output")
    parser.add_argument("--model", default="gpt-4o-mini")
    parser.add_argument("--threshold", type=int, default=4, help="The lowest score to keep.")
    parser.add_argument("--budget", type=float, help="Dollars.")
    parser.add_argument("--batch", action="store_true")
    arguments = parser.parse_args()

    # The passages are a job of their own, because each question needs all of them.
    folder = f"{arguments.output}.passages"
    passages = map_chunks(arguments.documents, split, folder, remove_columns=["text"]).load()
    ask = partial(chat, arguments.model, batch=arguments.batch)
    steps = [
        prompt_for_questions,
        ask(name="questions", output="asked", response_format=Questions),
        each_question,
        step(prompt_for_answer, fn_kwargs={"corpus": sorted(set(passages["passage"]))}),
        ask(name="answers", output="reasoning"),
        prompt_for_judge,
        ask(name="judge", input="case", output="verdict", response_format=Verdict),
        step(to_example, fn_kwargs={"threshold": arguments.threshold}),
    ]
    replies = ["asked", "reasoning", "verdict"]
    helpers = [
        "path",
        "passage",
        "question",
        "case",
        *replies,
        *(f"{name}_usage" for name in replies),
    ]
    map_chunks(
        folder,
        steps,
        arguments.output,
        remove_columns=helpers,
        budget=arguments.budget,
        max_errors=len(passages) // 20,
    )
