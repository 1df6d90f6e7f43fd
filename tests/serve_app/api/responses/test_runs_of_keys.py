"""Which of a tenant's keys may read, cancel and delete a background run."""

from tests.support.builders import gpu
from tests.support.fake_provider import FakeProvider
from tests.support.standalone import Standalone


def test_a_restricted_key_reaches_only_the_runs_that_it_or_its_keys_began(paths):
    provider = FakeProvider()
    with Standalone(paths, [gpu("a")], models=[{"name": "m", "providers": [{"url": provider.url}]}]) as server:
        tenant = server.tenant()

        def key_from(client, **limits):
            return server.http(client.post(f"/api/v1/tenants/{tenant.name}/keys", json=limits).json()["key"])

        teacher, other = key_from(server.api, concurrency=9), key_from(server.api, concurrency=9)
        student, classmate = key_from(teacher), key_from(teacher)
        begun = student.post("/v1/responses", json={"model": "m", "input": "Hi", "background": True})
        run = f"/v1/responses/{begun.raise_for_status().json()['id']}"
        for stranger in (other, classmate):
            answers = stranger.get(run), stranger.post(f"{run}/cancel"), stranger.delete(run)
            assert [answer.status_code for answer in answers] == [403] * 3
        assert [client.get(run).status_code for client in (student, teacher, tenant.http)] == [200] * 3
        assert teacher.delete(run).json()["deleted"]
    provider.close()
