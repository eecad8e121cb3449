"""Saves each response as a line of JSON, for `tokenbook import responses.jsonl` to record."""

from pathlib import Path

import openai

with Path("responses.jsonl").open("a", encoding="utf-8") as log:
    for term in ("debit", "credit"):
        question = [{"role": "user", "content": f"Define {term}."}]
        response = openai.OpenAI().chat.completions.create(model="gpt-5.4", messages=question)
        print(response.to_json(indent=None), file=log)
