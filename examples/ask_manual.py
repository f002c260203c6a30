"""Answers a question from a manual: python ask_manual.py MANUAL.txt QUESTION [URL]

The daemon needs --embedder. A real program would embed the manual once, and keep the vectors.
"""

import os
import sys
import textwrap
from pathlib import Path

import numpy as np
from openai import OpenAI

PASSAGE_CHARACTERS = 500
BATCH = 256
QUOTED = 3  # passages


def embed(client: OpenAI, texts: list[str]) -> np.ndarray:
    batches = (texts[start : start + BATCH] for start in range(0, len(texts), BATCH))
    items = [item for batch in batches for item in client.embeddings.create(model="any", input=batch).data]
    vectors = np.array([item.embedding for item in items])
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def main(manual: str, question: str, url: str = "http://127.0.0.1:8000") -> None:
    client = OpenAI(base_url=f"{url}/v1", api_key=os.environ.get("DSA_EDGE_API_KEY", "none"))
    paragraphs = Path(manual).read_text(encoding="utf-8-sig").split("\n\n")
    passages = [passage for paragraph in paragraphs for passage in textwrap.wrap(paragraph, PASSAGE_CHARACTERS)]
    similarities = embed(client, passages) @ embed(client, [question])[0]
    quoted = "\n\n".join(passages[index] for index in np.argsort(similarities)[-QUOTED:])  # the best is last
    prompt = f"{quoted}\n\nAnswer from the passages above. {question}"
    reply = client.chat.completions.create(model="any", messages=[{"role": "user", "content": prompt}], max_tokens=200)
    print(reply.choices[0].message.content)


if __name__ == "__main__":
    main(*sys.argv[1:])
