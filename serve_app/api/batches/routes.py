"""Serves /v1/files and /v1/batches."""

from fastapi import APIRouter

from cluster.ledger.stores import SharedStores
from serve_app.api.batches.store import FileStore
from serve_app.api.protocol import ApiProtocol, ClientCall
from serve_app.gateway.gateway import Gateway

router = APIRouter(prefix="/v1", tags=["batches"])


class BatchesProtocol(ApiProtocol):
    run_routes = ()
    router = router

    def __init__(self, gateway: Gateway, stores: SharedStores) -> None:
        super().__init__(gateway, stores)
        self.store = FileStore(stores.files)

    async def serve(self, call: ClientCall) -> None:
        raise AssertionError("No request to this protocol starts a run at once.")
