"""Fixtures for running other people's clients against the `server` of a folder below this one."""

import os
from pathlib import Path

import openai
import pytest

from cluster.engines.llamacpp import CPU_BUILD
from tests.support import conda_programs, npm


@pytest.fixture(scope="session")
def llama_server():
    return conda_programs.installed(CPU_BUILD, "llama-server")


@pytest.fixture
def environment(server, tenant, monkeypatch):
    """Gives the clients an address and a key, and nothing else."""
    for name in [name for name in os.environ if name.startswith(("OPENAI_", "LANGCHAIN_", "LANGSMITH_"))]:
        monkeypatch.delenv(name)  # It could name another server, or turn tracing on.
    monkeypatch.setenv("OPENAI_BASE_URL", f"{server.url}/v1")
    monkeypatch.setenv("OPENAI_API_KEY", tenant.key)
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@pytest.fixture
def client(environment):
    """This client checks each answer against its own types, which by default it takes on trust."""
    return openai.OpenAI(_strict_response_validation=True)


@pytest.fixture
def key_for_one_at_once(tenant):
    made = tenant.http.post(f"/api/v1/tenants/{tenant.name}/keys", json={"concurrency": 1})
    return made.raise_for_status().json()["key"]


@pytest.fixture(scope="module")
def node_folder():
    return npm.installed(Path(__file__).with_name("node_client"))
