"""Streams 50 mixed prompts to Gemini through OpenAI's SDK, and asks what to cut first."""

import os
import uuid
from itertools import product

import openai

import tokenbook

keys = {"gemini": os.environ["GEMINI_API_KEY"]}
client = openai.OpenAI(api_key="unused", http_client=tokenbook.http_client(keys=keys))

TASKS = [
    ("classify", "gemini-2.5-flash-lite", "In one word, is {} about money or about software?"),
    ("translate", "gemini-2.5-flash-lite", "Say '{}' in Korean, French and Swahili."),
    ("define", "gemini-3.5-flash", "Define {} in two sentences."),
    ("quiz", "gemini-3.5-flash", "Write three quiz questions on {}."),
    ("lesson", "gemini-3.1-pro-preview", "Teach {} to a beginner, with a worked example."),
]
TOPICS = ["accruals", "amortization", "caching", "cash flow", "double entry"]
TOPICS += ["hashing", "indexes", "inflation", "queues", "rate limits"]

run = uuid.uuid4().hex[:8]
for topic, (feature, model, prompt) in product(TOPICS, TASKS):
    messages = [{"role": "user", "content": prompt.format(topic)}]
    with tokenbook.tags(feature=feature, run=run):
        for _chunk in client.chat.completions.create(model=model, messages=messages, stream=True):
            pass  # A real program would show each chunk as it comes.

print(tokenbook.report(by="model", where={"tag:run": run}), end="\n\n")

savings = tokenbook.savings(where={"tag:run": run})
if first := savings.first:
    source = first["sources"][0]
    print(f"Try first: {first['title']}. It would have saved ${first['saved_usd']}.")
    print(f"Most of that is {source['feature']} on {source['model']}. {first['next_step']}")
else:
    print("No saving was found.")
