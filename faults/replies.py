"""A call's reply in its provider's form."""

import json

from faults.script import MODEL
from tests.support import replies as forms


def reply_pieces(call, with_usage):
    """A document or a stream's events. Final counts are never in the first half."""
    write = {"chat": _chat, "responses": _responses, "messages": _messages, "generate": _generate}
    reply = write[call.form](reply_id(call.number), call.counts, call.streams)
    if not call.streams:
        text = json.dumps(reply).encode()
        return [text[:40], text[40:]]
    if call.form == "chat" and not with_usage:
        del reply[-2]
    return [forms.sse([event], call.form in ("responses", "messages")).encode() for event in reply]


def reply_id(number):
    return f"reply-{number:020d}"


def _chat(name, counts, streams):
    cached = {"cached_tokens": counts.cached}
    usage = forms.chat_usage(counts.input, counts.output, prompt_tokens_details=cached)
    if not streams:
        return forms.chat(name, MODEL, usage)
    events = forms.chat_events(name, model=MODEL)
    events[-2]["usage"] = usage
    return events


def _responses(name, counts, streams):
    usage = forms.response_usage(counts.input, counts.output, cached_tokens=counts.cached)
    whole = forms.response(name, model=MODEL, usage=usage)
    if not streams:
        return whole
    events = forms.response_events(name)
    events[0]["response"]["model"], events[-1]["response"] = MODEL, whole
    return events


def _messages(name, counts, streams):
    usage = {"input_tokens": counts.input - counts.cached, "cache_read_input_tokens": counts.cached}
    output = {"output_tokens": counts.output}
    if not streams:
        return forms.message(name, MODEL, usage | output)
    events = forms.message_events(name, usage | {"output_tokens": 1}, output)
    events[0]["message"]["model"] = MODEL
    return events


def _generate(name, counts, streams):
    def event(candidates, finish):
        usage = forms.gemini_usage(
            counts.input, candidates, 60, cachedContentTokenCount=counts.cached
        )
        return forms.generated(name, MODEL, usage, finish=finish)

    last = event(counts.output - 60, "STOP")
    return [event(1, None), event(2, None), event(3, None), last] if streams else last
