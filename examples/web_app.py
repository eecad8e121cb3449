"""Tags each web request's LLM calls with its user. Start it with `uvicorn web_app:app`."""

import openai
from fastapi import FastAPI, Request
from fastapi.responses import StreamingResponse

import tokenbook

tokenbook.track()
client = openai.AsyncOpenAI()
app = FastAPI()
app.add_middleware(tokenbook.TagMiddleware, user=lambda scope: Request(scope).headers.get("x-user"))


@tokenbook.tags(feature="answers")
async def words(question):
    messages = [{"role": "user", "content": question}]
    stream = await client.chat.completions.create(model="gpt-5.4", messages=messages, stream=True)
    async for chunk in stream:
        yield chunk.choices[0].delta.content or ""


@app.get("/ask")
async def ask(question: str):
    return StreamingResponse(words(question), media_type="text/plain")
