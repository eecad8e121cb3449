"""Keeps each reply as a line of JSON. `tokenbook import replies.jsonl` books them later."""

from pathlib import Path

import openai

with Path("replies.jsonl").open("a", encoding="utf-8") as log:
    for term in ("debit", "credit"):
        question = [{"role": "user", "content": f"Define {term}."}]
        reply = openai.OpenAI().chat.completions.create(model="gpt-5.4", messages=question)
        print(reply.to_json(indent=None), file=log)
