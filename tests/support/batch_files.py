"""Makes files of requests, and sends them as batches with the official client."""

import json

CHAT = "/v1/chat/completions"


def request_line(custom_id, text="Hi", model="m", url=CHAT, **body):
    prompt = {CHAT: {"messages": [{"role": "user", "content": text}]}, "/v1/completions": {"prompt": text}}
    body = {"model": model, **prompt.get(url, {"input": text}), **body}
    return json.dumps({"custom_id": custom_id, "method": "POST", "url": url, "body": body}, ensure_ascii=False).encode()


def jsonl(lines):
    return b"".join(line + b"\n" for line in lines)


def upload(client, content, name="requests.jsonl", **fields):
    return client.files.create(file=(name, content), purpose="batch", **fields)


def submit(client, content, endpoint=CHAT, **fields):
    file = upload(client, content)
    return client.batches.create(input_file_id=file.id, endpoint=endpoint, completion_window="24h", **fields)
