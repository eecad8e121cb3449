"""A service with no database of its own. A shared server records and limits its calls.

TOKENBOOK_SERVER=https://... TOKENBOOK_KEY=tbk_... uvicorn team_service:app
"""

import os
from contextlib import asynccontextmanager

import openai
from fastapi import FastAPI, HTTPException, Request

import tokenbook


@asynccontextmanager
async def lifespan(app):
    # Leaving the block sends the last rows. uvicorn exits on SIGTERM, which skips exit handlers.
    with tokenbook.track(server=os.environ["TOKENBOOK_SERVER"], key=os.environ["TOKENBOOK_KEY"]):
        async with openai.AsyncOpenAI() as app.state.client:
            yield


app = FastAPI(lifespan=lifespan)
# In a real service the user comes from your own sign-in, which a caller cannot choose.
app.add_middleware(tokenbook.TagMiddleware, user=lambda scope: Request(scope).headers.get("x-user"))


@app.get("/ask")
async def ask(question: str):
    try:
        with tokenbook.tags(feature="answers") as spent:
            response = await app.state.client.chat.completions.create(
                model="gpt-5.4",
                messages=[{"role": "user", "content": question}],
                max_completion_tokens=500,
            )
    except openai.APIStatusError as error:
        if error.status_code == 402:
            raise HTTPException(402, "Your allowance is used up.") from error
        raise
    return {"answer": response.choices[0].message.content, "cost_usd": str(spent.cost_usd)}
