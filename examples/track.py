"""Two lines track every call. A block tags its calls and says what they cost."""

import anthropic
import openai

import tokenbook

tokenbook.track(app="examples")

question = [{"role": "user", "content": "What is double-entry bookkeeping?"}]
with tokenbook.tags(feature="second-opinion", user="u-17") as spent:
    openai.OpenAI().chat.completions.create(model="gpt-5.4", messages=question)
    anthropic.Anthropic().messages.create(
        model="claude-sonnet-4-6", messages=question, max_tokens=300
    )

print(spent)
print(tokenbook.report(by="model", where={"feature": "second-opinion"}))
