"""Records a response explicitly, without hooking any HTTP library."""

from google import genai

import tokenbook

with genai.Client() as client:
    response = client.models.generate_content(model="gemini-2.5-flash-lite", contents="Say hello.")

call = tokenbook.record(response, feature="greeting")
print(call.model, call.cost_usd, call.cost_status)
