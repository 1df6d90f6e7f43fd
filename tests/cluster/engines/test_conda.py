"""Installs into a cache that other processes share. No package is downloaded."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from cluster.engines import conda

PACKAGE = conda.Package("engine", "1", "cpu")


@pytest.fixture
def installs(monkeypatch):
    async def install(package, prefix, downloads):
        (prefix / "bin").mkdir(parents=True)
        (prefix / "bin" / "server").touch()
        installs.append(package)

    installs = []
    monkeypatch.setattr(conda, "_install", install)
    return installs


def install(root):
    conda.install(PACKAGE, root, "server", otherwise="give up")
    return conda.find(PACKAGE, root, "server")


def test_two_first_starts_install_once(installs, tmp_path):
    with ThreadPoolExecutor() as pool:
        found = list(pool.map(install, [tmp_path] * 2))
    assert (installs, found) == ([PACKAGE], [PACKAGE.prefix(tmp_path) / "bin" / "server"] * 2)


def test_an_installation_that_has_lost_its_program_is_made_again(installs, tmp_path):
    install(tmp_path).unlink()
    assert install(tmp_path).exists()
