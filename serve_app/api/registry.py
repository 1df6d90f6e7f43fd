"""The protocols that the gateway speaks. A protocol that is listed here is served, and described in /openapi.json."""

from serve_app.api.anthropic.routes import AnthropicProtocol
from serve_app.api.batches.routes import BatchesProtocol
from serve_app.api.cohere.routes import CohereProtocol
from serve_app.api.openai.routes import OpenAiProtocol
from serve_app.api.protocol import ApiProtocol
from serve_app.api.responses.routes import ResponsesProtocol

PROTOCOLS: list[type[ApiProtocol]] = [
    OpenAiProtocol,
    ResponsesProtocol,
    AnthropicProtocol,
    CohereProtocol,
    BatchesProtocol,
]

RUN_PATHS = {route.path: protocol for protocol in PROTOCOLS for route in protocol.run_routes}
"""The protocol that serves each path to which a POST starts a run."""
