"""Files and batches through the official client, up to the point where a batch begins to run."""

import asyncio
import codecs
import gzip
import json
import socket

import httpx
import openai
import pytest

from cluster.common.paths import Paths
from cluster.common.units import MIB
from cluster.control.batches.files import LARGEST_FILE
from cluster.ledger.stores import Folder
from serve_app.api.batches import outline
from serve_app.api.batches.files import Files
from serve_app.api.batches.store import FileStore
from serve_app.api.proxied_files import pace_files
from tests.support import standalone
from tests.support.batch_files import CHAT, jsonl, request_line, submit, upload
from tests.support.builders import gpu, model
from tests.support.nodes import NODES, running_nodes
from tests.support.standalone import Standalone
from tests.support.waiting import until

MAX_BODY, QUOTA = 64 * 1024, 4 * MIB
LINES = [request_line("a", "Grüße\u2028日本"), request_line("b"), request_line("c")]
CLEAN = jsonl(LINES)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """No model fits the device, so batches stay as they are made."""
    folder, models = tmp_path_factory.mktemp("files"), [model(name, gib=99, min_replicas=0) for name in ("m", "other")]
    gateway = {"max_body": MAX_BODY, "file_quota": QUOTA}
    with Standalone(Paths(folder, folder / "cache"), [gpu("a")], models=models, gateway=gateway) as server:
        yield server


@pytest.fixture
def tenant(server):
    return server.tenant()


def indexed(server, file):
    """Returns the file's requests as the runner reads them, with their line numbers."""

    async def read():
        store = FileStore(Folder(server.paths.files))
        return [(entry.line, await store.request(file.id, entry)) for entry in await store.index(file.id)]

    return asyncio.run(read())


def problems(batch):
    assert (batch.status, batch.failed_at is not None, batch.request_counts.total) == ("failed", True, 0)
    assert all(error.message.startswith(f"Line {error.line}: ") for error in batch.errors.data if error.line)
    return [(error.line, error.code) for error in batch.errors.data]


def test_a_file_is_listed_read_back_and_deleted(server, tenant):
    client, name = tenant.openai, "évals; 1.jsonl"
    file = upload(client, CLEAN, name, expires_after={"anchor": "created_at", "seconds": 3600})
    assert (file.bytes, file.filename, file.purpose, file.status) == (len(CLEAN), name, "batch", "processed")
    assert file.expires_at - file.created_at in (3599, 3600)
    assert client.files.wait_for_processing(file.id) == file
    assert client.files.content(file.id).content == CLEAN

    ids = [file.id, *(upload(client, CLEAN).id for _ in range(4))]
    assert [one.id for one in client.files.list(limit=2)] == ids[::-1]
    assert client.files.list(purpose="batch_output").data == []
    assert [client.files.delete(one.id).id for one in client.files.list(limit=2, order="asc", purpose="batch")] == ids
    with pytest.raises(openai.NotFoundError):
        client.files.content(file.id)
    assert not any((server.paths.files / one).exists() for one in ids)


@pytest.mark.parametrize(
    ("content", "numbers"),
    [
        (codecs.BOM_UTF8 + CLEAN, [1, 2, 3]),
        (CLEAN.replace(b"\n", b"\r\n"), [1, 2, 3]),
        (CLEAN.replace(b"\n", b"\r"), [1, 2, 3]),
        (CLEAN.rstrip(), [1, 2, 3]),
        (b"\n \t\r\n" + CLEAN.replace(b"\n", b"\n\n"), [3, 5, 7]),
        (b"".join(codecs.BOM_UTF8 + line + b"\n" for line in LINES), [1, 2, 3]),
    ],
    ids=["mark", "crlf", "cr", "no last newline", "blank lines", "joined files"],
)
def test_a_file_as_people_save_it_has_the_requests_of_a_clean_one(server, tenant, content, numbers):
    file = upload(tenant.openai, content)
    assert indexed(server, file) == list(zip(numbers, LINES, strict=True))
    assert tenant.openai.files.content(file.id).content == content


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (CLEAN.decode().encode("utf-16"), "UTF-16"),
        (CLEAN.decode().encode("utf-16-be"), "UTF-16"),
        (request_line("é").decode().encode("cp1252"), "not in UTF-8"),
        (gzip.compress(CLEAN), "not text"),
        (json.dumps(list(map(json.loads, LINES)), indent=2).encode(), "JSON array"),
        (json.dumps(json.loads(LINES[0]), indent=2).encode(), "on one line"),
        (b"", "no requests"),
        (codecs.BOM_UTF8 + b"\r\n", "no requests"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_in_another_format_gets_one_message_that_names_it(tenant, content, cause):
    (error,) = submit(tenant.openai, content).errors.data
    assert cause in error.message


def test_bad_lines_are_named_by_their_numbers_across_parts(server, tenant):
    filler = [request_line(f"fill-{number}", "x" * 5000) for number in range(150)]
    bad = {
        b'{"custom_id": "SECRET",': "invalid_json_line",
        request_line("SECRET"): "duplicate_custom_id",
        request_line("d", url="/v1/embeddings"): "mismatched_url",
        request_line("e", url="/v1/moderations"): "invalid_value",
        request_line("f", "x" * MIB): "line_too_long",
        request_line("g", model="other"): "mismatched_model",
        request_line(7): "invalid_value",
        b'"text"': "invalid_json_line",
        request_line("h").replace(b"POST", b"GET"): "invalid_value",
        request_line("i", model=None): "invalid_value",
        request_line("j", deep=json.loads("[" * 300 + "]" * 300)): "invalid_json",
    }
    content = b"\r\n".join([b"", request_line("SECRET"), *filler, *bad, request_line("last")])
    batch = submit(tenant.openai, content)
    assert problems(batch) == list(enumerate(bad.values(), 153))
    assert "Line 2 has the same custom_id" in batch.errors.data[1].message
    assert tenant.openai.files.content(batch.input_file_id).content == content
    assert not any(b"SECRET" in record.read_bytes() for record in server.paths.ledger.iterdir())
    assert len(problems(submit(tenant.openai, b"x\n" * 100_000))) == 20


def test_a_batch_needs_a_model_that_its_key_may_use_for_its_endpoint(server, tenant):
    limited = server.api.post(f"/api/v1/tenants/{tenant.name}/keys", json={"models": ["other"]}).json()["key"]
    assert problems(submit(tenant.openai.copy(api_key=limited), b"\n" + CLEAN)) == [(2, "model_not_allowed")]
    assert problems(submit(tenant.openai, request_line("a", model="gone"))) == [(1, "model_not_found")]
    embedding = request_line("a", url="/v1/embeddings")
    assert problems(submit(tenant.openai, embedding, "/v1/embeddings")) == [(1, "wrong_endpoint")]
    assert problems(submit(tenant.openai, jsonl([embedding, request_line("b")]))) == [(1, "mismatched_url")]


def test_sorting_the_index_puts_common_prefixes_together(server, tenant):
    lines = [request_line(str(n), "Rules. " * 700 + f"Paper {n % 3}. " * 300 + f"Question {n}") for n in range(12)]
    file = upload(tenant.openai, jsonl(lines))
    index = asyncio.run(FileStore(Folder(server.paths.files)).index(file.id))
    papers = [int(entry.custom_id) % 3 for entry in sorted(index, key=lambda entry: entry.prefix)]
    assert papers == sorted(papers, key=papers.index)


def test_batches_are_listed_and_cancelled(server, tenant):
    client = tenant.openai
    first, second, third = (submit(client, CLEAN, metadata={"run": "<b>1</b>"}) for _ in range(3))
    assert (first.status, first.model, first.endpoint, first.errors) == ("in_progress", "m", CHAT, None)
    assert (first.request_counts.total, first.expires_at - first.created_at) == (3, 24 * 3600)
    assert [one.id for one in client.batches.list(limit=2)] == [third.id, second.id, first.id]
    assert client.batches.retrieve(first.id).metadata == {"run": "<b>1</b>"}
    assert client.batches.cancel(first.id).status in ("cancelling", "cancelled")
    assert client.batches.cancel(first.id).cancelling_at
    assert server.api.post(f"/v1/batches/{second.id}/cancel").json()["metadata"] is None
    with pytest.raises(openai.ConflictError):
        client.batches.cancel(submit(client, b"").id)


def test_files_and_batches_are_private_to_their_tenant_and_to_a_restricted_key(server, tenant):
    def statuses(http):
        paths = [f"files/{batch.input_file_id}", f"files/{batch.input_file_id}/content", f"batches/{batch.id}"]
        body = {"input_file_id": batch.input_file_id, "endpoint": CHAT, "completion_window": "24h"}
        answers = [*(http.get(f"/v1/{path}") for path in paths), http.post("/v1/batches", json=body)]
        answers += [http.post(f"/v1/batches/{batch.id}/cancel"), http.delete(f"/v1/{paths[0]}")]
        return [answer.status_code for answer in answers]

    def key(**fields):
        return server.api.post(f"/api/v1/tenants/{tenant.name}/keys", json=fields).raise_for_status().json()["key"]

    for member in ("ann", "bob"):
        server.api.post(f"/api/v1/tenants/{tenant.name}/members", json={"member": member}).raise_for_status()
    batch = submit(tenant.openai.copy(api_key=key(member="ann")), CLEAN)
    for other, status in ((server.tenant().key, 404), (key(concurrency=1), 403), (key(member="bob"), 403)):
        http = server.http(other)
        assert statuses(http) == [status] * 6
        assert (http.get("/v1/files").json()["data"], http.get("/v1/batches").json()["data"]) == ([], [])
    assert statuses(server.api) == [403, 403, 200, 403, 200, 403]
    assert tenant.openai.files.content(batch.input_file_id).content == CLEAN
    assert statuses(server.http(key(member="ann"))) == [200] * 6


def begin_upload(server, tenant, size, sent):
    """Declares a form of this size, sends the beginning of it, and returns the connection."""
    connection = socket.create_connection(("127.0.0.1", server.port))
    head = f"POST /v1/files HTTP/1.1\r\nhost: x\r\nauthorization: Bearer {tenant.key}\r\ncontent-length: {size}\r\n"
    head += "content-type: multipart/form-data; boundary=b\r\n\r\n"
    connection.sendall(head.encode() + b'--b\r\ncontent-disposition: form-data; name="file"\r\n\r\n' + sent)
    return connection


def try_upload(tenant, content):
    return tenant.http.post("/v1/files", files={"file": content}, data={"purpose": "batch"})


def test_a_file_past_a_limit_is_refused_before_it_is_sent(server, tenant):
    for size, status in ((LARGEST_FILE + MIB, b"413"), (QUOTA + MIB, b"409")):
        with begin_upload(server, tenant, size, b"") as connection:
            assert connection.recv(100).split()[1] == status


def test_an_upload_holds_its_part_of_the_quota_until_it_is_abandoned(server, tenant):
    def has_begun():
        records = (record.read_text() for record in server.paths.ledger.glob("*.record"))
        return any("upload_begun" in record and f'"{tenant.name}"' in record for record in records)

    with begin_upload(server, tenant, QUOTA, CLEAN):
        until(has_begun)
        assert try_upload(tenant, CLEAN).status_code == 409
    until(lambda: try_upload(tenant, CLEAN).status_code == 200)
    assert len(tenant.openai.files.list().data) == 1


def test_the_quota_is_exact_even_if_the_size_is_not_declared(tenant):
    def chunked(content):
        form = tenant.http.build_request("POST", "/v1/files", files={"file": content}, data={"purpose": "batch"})
        headers = {"content-type": form.headers["content-type"]}
        return tenant.http.post("/v1/files", content=iter([form.read()]), headers=headers)

    assert chunked(b"[" * (QUOTA - 10)).status_code == 200
    for send in (chunked, lambda content: try_upload(tenant, content)):
        assert send(b"[" * 11).json()["error"]["code"] == "file_quota_exceeded"
    assert try_upload(tenant, b"[" * 10).status_code == 200


def test_a_refused_upload_names_the_cause_and_leaves_nothing(server, tenant, monkeypatch):
    monkeypatch.setattr(outline, "MOST_REQUESTS", 150)
    before, file, batch = set(server.paths.files.glob("*")), {"file": CLEAN}, {"purpose": "batch"}
    for request, cause in (
        ({"files": {"file": jsonl(request_line(str(n), "x" * 5000) for n in range(151))}, "data": batch}, "line 151"),
        ({"files": file, "data": {"purpose": "fine-tune"}}, "purpose"),
        ({"files": file, "data": batch | {"expires_after[seconds]": 5}}, "3600"),
        ({"files": {"other": CLEAN}, "data": batch}, "file: Field required"),
        ({"files": [*file.items()] * 2, "data": batch}, "twice"),
        ({"files": file, "data": {"purpose": "x" * MIB}}, "outside the field"),
        ({"json": batch}, "multipart/form-data"),
        ({"content": b"--b\r\n", "headers": {"content-type": "multipart/form-data; boundary=b"}}, "last boundary"),
    ):
        assert cause in tenant.http.post("/v1/files", **request).json()["error"]["message"]
    assert set(server.paths.files.glob("*")) == before
    assert try_upload(tenant, b"[" * QUOTA).status_code == 200


def test_a_damaged_file_is_never_passed_off_as_whole(server, tenant):
    file = upload(tenant.openai, CLEAN)
    part = server.paths.files / file.id / "0"
    part.write_bytes(part.read_bytes().replace(b"Hi", b"Ho"))
    assert tenant.http.get(f"/v1/files/{file.id}/content").json()["error"]["code"] == "file_damaged"
    with pytest.raises(Exception, match="damaged"):
        indexed(server, file)


@pytest.mark.parametrize("middleware", [lambda app: app, pace_files], ids=["haproxy", "serve's proxy"])
def test_a_download_of_many_parts_is_whole_or_is_seen_to_be_cut_short(paths, monkeypatch, middleware):
    build_app = standalone.build_app
    monkeypatch.setattr(standalone, "build_app", lambda *arguments: middleware(build_app(*arguments)))
    with Standalone(paths, [gpu("a")]) as server:
        tenant, content = server.tenant(), jsonl(request_line(str(n), "x" * 50_000) for n in range(100))
        file = upload(tenant.openai, content)
        assert tenant.openai.files.content(file.id).content == content
        assert tenant.openai.files.content(upload(tenant.openai, b"").id).content == b""
        assert tenant.http.get("/v1/files/other/content").json()["error"]["code"] == "file_not_found"
        (paths.files / file.id / "8").unlink()
        with pytest.raises(httpx.RemoteProtocolError, match="complete message body"):
            tenant.http.get(f"/v1/files/{file.id}/content")


async def test_gateways_share_files_and_their_quota_and_what_a_crash_left_is_swept(paths):
    async with running_nodes(paths, gateway={"file_quota": 2 * len(CLEAN)}) as nodes:
        key, form = await nodes.key("acme"), {"files": {"file": CLEAN}, "data": {"purpose": "batch"}}
        answers = [await nodes.call(node, "POST", "/v1/files", key, **form) for node in NODES]
        assert [answer.status_code for answer in answers] == [200, 200, 409]
        kept = [answer.json()["id"] for answer in answers[:2]]
        assert (await nodes.call("two", "GET", f"/v1/files/{kept[0]}/content", key)).content == CLEAN

        store = FileStore(Folder(paths.files))
        await store.write_input("file-left", 0, CLEAN)
        await Files(nodes.gateways["head"], store).sweep()
        assert sorted(await store.ids()) == sorted(kept)
