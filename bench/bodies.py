"""Measures the proxy's CPU on 200 KB requests of the kinds that real programs send."""

import base64
import json
import random
import struct
import sysconfig
from contextlib import ExitStack
from pathlib import Path
from urllib.parse import urlsplit

from bench import proxies, servers
from bench.load import PROMPT_ID, USER, varied_requests

SIZE, STEPS, TOOLS = 200_000, 80, 20
CHAT = "OpenAI chat"
DRAW = random.Random(1)


def agent_steps():
    """Yield the arguments and the result of each tool call. The results are real source code."""
    code = (Path(sysconfig.get_path("stdlib")) / "argparse.py").read_text() * 2
    for step in range(STEPS):
        arguments = {"file_path": f"/src/module{step}.py", "offset": step}
        yield f"call_{step}", arguments, code[step * 1900 :][:1900]


def tools(schema_field):
    argument = {"type": "string", "description": "The path of the file, which must be absolute."}
    schema = {"type": "object", "properties": {f"field{n}": argument for n in range(5)}}
    about = "Reads a file from the disk, and returns it with the numbers of its lines. " * 6
    return [{"name": f"tool{n}", "description": about, schema_field: schema} for n in range(TOOLS)]


def chat_agent():
    turns = [{"role": "user", "content": PROMPT_ID}]
    for id_, arguments, result in agent_steps():
        function = {"name": "tool1", "arguments": json.dumps(arguments)}
        call = {"id": id_, "type": "function", "function": function}
        turns.append({"role": "assistant", "content": None, "tool_calls": [call]})
        turns.append({"role": "tool", "tool_call_id": id_, "content": result})
    listed = [{"type": "function", "function": tool} for tool in tools("parameters")]
    return {"messages": turns, "tools": listed}


def responses_agent():
    items = [{"role": "user", "content": PROMPT_ID}]
    for id_, arguments, result in agent_steps():
        call = {"name": "tool1", "arguments": json.dumps(arguments)}
        items.append({"type": "function_call", "call_id": id_, **call})
        items.append({"type": "function_call_output", "call_id": id_, "output": result})
    return {"input": items, "tools": [{"type": "function", **t} for t in tools("parameters")]}


def claude_agent():
    turns = [{"role": "user", "content": PROMPT_ID}]
    for id_, arguments, result in agent_steps():
        use = {"type": "tool_use", "id": id_, "name": "tool1", "input": arguments}
        answer = {"type": "tool_result", "tool_use_id": id_, "content": result}
        turns += [{"role": "assistant", "content": [use]}, {"role": "user", "content": [answer]}]
    answer["cache_control"] = {"type": "ephemeral"}
    return {"max_tokens": 8000, "messages": turns, "tools": tools("input_schema")}


def gemini_agent():
    turns = [{"role": "user", "parts": [{"text": PROMPT_ID}]}]
    for _, arguments, result in agent_steps():
        call = {"functionCall": {"name": "tool1", "args": arguments}}
        answer = {"functionResponse": {"name": "tool1", "response": {"output": result}}}
        turns += [{"role": "model", "parts": [call]}, {"role": "user", "parts": [answer]}]
    return {"contents": turns, "tools": [{"functionDeclarations": tools("parameters")}]}


def korean(bytes_per_letter):
    letters = [chr(code) for code in range(0xAC00, 0xD7A4)]
    words = 2000 // (3 * bytes_per_letter + 1)
    texts = (
        " ".join("".join(DRAW.choices(letters, k=3)) for _ in range(words))
        for _ in range(SIZE // 2030)
    )
    return {"messages": [{"role": "user", "content": text} for text in (PROMPT_ID, *texts)]}


def image():
    png = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR" + struct.pack(">II", 800, 600)
    url = "data:image/png;base64," + base64.b64encode(png + DRAW.randbytes(SIZE * 3 // 4)).decode()
    parts = [{"type": "text", "text": PROMPT_ID}, {"type": "image_url", "image_url": {"url": url}}]
    return {"messages": [{"role": "user", "content": parts}]}


# Each has its API, its fields, and whether its JSON is ASCII, as Python's `json` writes it.
BODIES = {
    "An agent, OpenAI chat": (CHAT, chat_agent, False),
    "An agent, OpenAI responses": ("OpenAI responses", responses_agent, False),
    "An agent, Anthropic": ("Anthropic", claude_agent, False),
    "An agent, Gemini": ("Gemini", gemini_agent, False),
    "Korean": (CHAT, lambda: korean(3), False),
    "Korean, in escapes": (CHAT, lambda: korean(6), True),
    "An image": (CHAT, image, False),
}


def requests_for(server, title):
    api, build, is_ascii = BODIES[title]
    path, model, _ = proxies.OTHER_APIS.get(api) or (urlsplit(server.url).path, server.model, 0)
    fields = build() | ({"model": model} if model else {})
    body = json.dumps(fields, separators=(",", ":"), ensure_ascii=is_ascii).encode()
    head = (
        f"POST {path} HTTP/1.1\r\nhost: {urlsplit(server.url).netloc}\r\n"
        f"authorization: Bearer {server.key}\r\ncontent-type: application/json\r\n"
        f"x-tokenbook-user: {USER}\r\ncontent-length: {len(body)}\r\n\r\n"
    )
    return varied_requests(head.encode() + body, proxies.USERS)


def run(folder, rounds, seconds):
    """TensorZero takes only OpenAI's chat format."""
    workload = proxies.WORKLOADS["200 KB request"]
    print(f"CPU per call in µs: median of {rounds} rounds (range), and median latency\n")
    print("| 200 KB | Key and budget | Plain | TensorZero |\n| --- | ---: | ---: | ---: |")
    with ExitStack() as stack:
        upstream = stack.enter_context(servers.provider(folder))
        starting = (
            servers.tokenbook(folder / "team", upstream, None, proxies.BUDGET, True),
            servers.tokenbook(folder / "plain", upstream),
            servers.tensorzero(folder, upstream),
        )
        started = [*map(stack.enter_context, starting)]
        for title, (api, *_) in BODIES.items():
            sides = started if api == CHAT else started[:2]
            loads = [(server, requests_for(server, title), []) for server in sides]
            for length in [0.2] + [seconds] * rounds:
                for server, requests, results in loads:
                    results.append(proxies.measure(server, workload, length, requests))
            cells = [proxies.summary(results[1:]) for _, _, results in loads] + [""]
            print(f"| {title} | " + " | ".join(cells[:3]) + " |", flush=True)
