from cluster.common.ids import stable_hash


def test_the_hashes_that_the_ledger_stores_never_change():
    assert stable_hash("m", 4096, None, {"b": 1, "a": ("x",)}) == "dcc0489d62b98b11b21e63499ca93a55"
