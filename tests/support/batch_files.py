"""Makes files of requests, and sends them as batches with the official client."""

import json

from tests.support.waiting import until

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


def has_ended(batch):
    return batch.status in ("completed", "failed", "expired", "cancelled")


def results(client, batch):
    """Waits for the batch's end, and returns it with the lines of its output and error files, by `custom_id`."""
    ended = until(lambda: has_ended(found := client.batches.retrieve(batch.id)) and found)
    files = (ended.output_file_id, ended.error_file_id)
    return ended, *by_custom_id(*(client.files.content(file).content if file else b"" for file in files))


def by_custom_id(*contents):
    """Requires that no request has two results."""
    files = [[json.loads(line) for line in content.splitlines()] for content in contents]
    ids = [line["custom_id"] for lines in files for line in lines]
    assert len(ids) == len(set(ids))
    return [{line["custom_id"]: line for line in lines} for lines in files]
