"""Short ways to write the frames of each protocol."""

USAGE = {"prompt_tokens": 100, "completion_tokens": 10}


def chunk(finish=None, **delta):
    return {"choices": [{"delta": delta, "finish_reason": finish}]}


def fragment(arguments, name=None, **more):
    return chunk(tool_calls=[{"function": {"name": name, "arguments": arguments}, **more}])


def message(*blocks, stop="end_turn", start=None, totals=None, **ending):
    """An Anthropic stream. Each block is its first form, or a list of that and its deltas."""
    usage = {"input_tokens": 100, "output_tokens": 1} | (start or {})
    frames = [{"type": "message_start", "message": {"content": [], "usage": usage}}]
    for index, block in enumerate(blocks):
        first, *deltas = block if isinstance(block, list) else [block]
        frames.append({"type": "content_block_start", "index": index, "content_block": first})
        frames += [{"type": "content_block_delta", "index": index, "delta": d} for d in deltas]
        frames.append({"type": "content_block_stop", "index": index})
    usage = {"output_tokens": 10} | (totals or {})
    frames.append(
        {"type": "message_delta", "delta": {"stop_reason": stop, **ending}, "usage": usage}
    )
    return [*frames, {"type": "message_stop"}]


def text_block(text, *citations):
    cited = [{"type": "citations_delta", "citation": citation} for citation in citations]
    return [{"type": "text", "text": ""}, *cited, {"type": "text_delta", "text": text}]


def event(kind, **fields):
    return {"type": f"response.{kind}", **fields}


def said(text, **fields):
    return {"type": "message", "content": [{"type": "output_text", "text": text}], **fields}


def response(*items, usage=None, **fields):
    """A Responses stream whose items come whole."""
    frames = []
    for index, item in enumerate(items):
        frames.append(event("output_item.added", item=item, output_index=index))
        frames.append(event("output_item.done", item=item, output_index=index))
    usage = {"input_tokens": 100, "output_tokens": 10} | (usage or {})
    return [*frames, event("completed", response={"output": items, "usage": usage, **fields})]


SEARCH = {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {"query": "it"}}
CODE = {"type": "server_tool_use", "id": "c", "name": "code_execution", "input": {"code": "f()"}}
CALLER = {"type": "code_execution_20260120", "tool_id": "c"}
CALL = {"type": "tool_use", "id": "t", "name": "lookup", "input": {"key": "a"}}
FUNCTION = {"type": "function_call", "call_id": "c", "name": "lookup", "arguments": '{"key": "a"}'}
