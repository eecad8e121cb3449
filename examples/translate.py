"""OpenAI's SDK calls Gemini and Claude, with no server. Each call is recorded."""

import os

import openai

import tokenbook

keys = {"gemini": os.environ["GEMINI_API_KEY"], "anthropic": os.environ["ANTHROPIC_API_KEY"]}
client = openai.OpenAI(api_key="unused", http_client=tokenbook.http_client(keys=keys))

question = [{"role": "user", "content": "What is a ledger?"}]
for model in ("gemini-2.5-flash-lite", "claude-sonnet-4-6"):
    with tokenbook.tags(feature="comparison") as spent:
        response = client.chat.completions.create(model=model, messages=question)
    print(f"{model}, {spent}: {response.choices[0].message.content}")
