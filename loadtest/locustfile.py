"""Loads any Slotbook with seat, spot, long-context and embedding users, and measures their speeds.

    export LOCUST_SPOT_KEY=...   # any tenant's key
    export LOCUST_SEAT_KEY=...   # the key of a tenant with a seat on the model
    locust -f loadtest/locustfile.py --host http://127.0.0.1:8000 --headless --users 20 --run-time 2m \\
        --model smol --seat-rate 30 --embedding-model minilm

A kind of user runs only if it has its key and its model. There are `--seat-streams` seat users, and the rest of
`--users` are spot, long-context and embedding users, as 6 to 1 to 1. Each option is also read from the environment, as
`LOCUST_MODEL` and so on. The requests are real, and are charged.

Beside each kind's whole requests, the statistics have two rows for each kind and tier, such as "spot as spot". Their
types are "first token, ms" and "tokens/s", in place of a time. A seat's request that is served on another tier fails,
and so does one under `--seat-rate`.
"""

import itertools
import json
import random
import time
from argparse import Namespace
from typing import Any

from locust import HttpUser, between, events, task
from locust.clients import ResponseContextManager
from locust.env import Environment
from locust.exception import StopUser

_WORDS = ("the", "and", "for", "you", "was", "are", "not", "but", "all", "can", "had", "her", "one", "our", "out")
_finished = itertools.count(1)


def add_options(parser: Any) -> None:
    def option(name: str, default: float | str, text: str, **more: bool) -> None:
        variable = f"LOCUST_{name.upper().replace('-', '_')}"
        parser.add_argument(f"--{name}", type=type(default), default=default, env_var=variable, help=text, **more)

    option("spot-key", "", "for spot, long-context and embedding users", include_in_web_ui=False)
    option("seat-key", "", "of a tenant with a seat on the model", include_in_web_ui=False)
    option("model", "", "for chat")
    option("embedding-model", "", "for embeddings")
    option("seat-rate", 0.0, "the tokens/s that the seat promises; 0 does not check it")
    option("seat-streams", 1, "how many seat users there are")
    option("answer-tokens", 100, "the mean max_tokens")
    option("long-tokens", 1500, "the length of a long prompt, which with its answer must fit the context; 0 for none")
    option("requests-each", 0, "end once every user has sent this many; 0 for no end. Not with workers")


def choose_users(environment: Environment, **_: object) -> None:
    """Keeps only the kinds of user for which the options give a key and a model."""
    options: Any = environment.parsed_options
    SeatUser.fixed_count = options.seat_streams
    if getattr(options, "worker", False):  # A worker runs the users that its master chooses.
        return
    environment.user_classes[:] = [
        kind for kind in environment.user_classes if issubclass(kind, Tenant) and kind.can_run(options)
    ]
    if not environment.user_classes:
        raise SystemExit("Give --model with --spot-key or --seat-key, or --embedding-model with --spot-key.")


events.init_command_line_parser.add_listener(add_options)  # type: ignore[no-untyped-call]
events.init.add_listener(choose_users)  # type: ignore[no-untyped-call]


class Tenant(HttpUser):
    """The base of every kind of user. It sends streamed chats, and reports their first-token time and speed."""

    abstract = True
    wait_time = between(0.02, 0.2)
    timeout_s = 300
    ignores_eos = True
    """`ignore_eos` gives answers their full length. It is dropped if a provider of the openai dialect refuses it."""
    kind: str
    key_option = "spot_key"
    needs: tuple[str, ...] = ("model",)
    """The options that must be set, besides the key, for this kind of user to run."""

    @classmethod
    def can_run(cls, options: Namespace) -> bool:
        return all(getattr(options, name) for name in (cls.key_option, *cls.needs))

    @property
    def model(self) -> str:
        return str(self.options.model)

    def on_start(self) -> None:
        self.options, self.sent = self.environment.parsed_options, 0
        self.client.headers["authorization"] = f"Bearer {getattr(self.options, self.key_option)}"

    @task
    def send_and_count(self) -> None:
        self.send()
        self.sent += 1
        if self.sent == self.options.requests_each:
            runner = self.environment.runner
            if next(_finished) == runner.target_user_count:
                runner.greenlet.spawn(runner.quit)  # Quitting stops this user, so it runs in another greenlet.
            raise StopUser

    def send(self) -> None:
        self.chat(random.randint(20, 200))

    def chat(self, prompt_tokens: int) -> None:
        body = {
            "model": self.model,
            "messages": [{"role": "user", "content": _text(prompt_tokens)}],
            "max_tokens": max(2, round(self.options.answer_tokens * random.uniform(0.5, 1.5))),
            "ignore_eos": self.ignores_eos,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        sent_s = time.perf_counter()
        with self._post("/v1/chat/completions", body, stream=True) as answer:
            if body["ignore_eos"] and answer.status_code == 400 and "ignore_eos" in answer.text:
                Tenant.ignores_eos = False
                answer.success()
                return
            try:
                times_s, tokens = _read_stream(answer)
            except (OSError, ValueError) as error:
                answer.failure(str(error))
                return
            finally:
                # Locust would time a stream only until its headers.
                answer.request_meta["response_time"] = 1000 * (time.perf_counter() - sent_s)
            tier = answer.headers.get("x-slotbook-tier", "waited")  # After 15 s in a queue, no tier is named.
            self.report("first token, ms", tier, 1000 * (times_s[0] - sent_s))
            speed = (tokens - 1) / (times_s[-1] - times_s[0]) if len(times_s) > 1 else None
            if speed is not None:
                self.report("tokens/s", tier, speed)
            if fault := self.fault(tier, speed):
                answer.failure(fault)

    def fault(self, tier: str, speed: float | None) -> str | None:
        """Returns why an answer that arrived whole still counts as a failure, or None."""
        return None

    def report(self, measure: str, tier: str, value: float) -> None:
        # This is not logged as a request, so that it stays out of the totals.
        self.environment.stats.get(f"{self.kind} as {tier}", measure).log(value, 0)

    def _post(self, path: str, body: dict[str, Any], stream: bool = False) -> ResponseContextManager:
        return self.client.post(
            path, json=body, name=self.kind, stream=stream, timeout=self.timeout_s, catch_response=True
        )


class SeatUser(Tenant):
    kind, key_option, needs = "seat", "seat_key", ("model", "seat_streams")

    def send(self) -> None:
        self.chat(random.randint(10, 30))

    def fault(self, tier: str, speed: float | None) -> str | None:
        if tier != "seat":
            return f"served as {tier}"
        return "slower than --seat-rate" if speed is not None and speed < self.options.seat_rate else None


class SpotUser(Tenant):
    kind, weight = "spot", 6


class LongContextUser(Tenant):
    kind, needs = "long-context", ("model", "long_tokens")

    def send(self) -> None:
        self.chat(self.options.long_tokens)


class EmbeddingUser(Tenant):
    kind, needs = "embedding", ("embedding_model",)

    def send(self) -> None:
        texts = [_text(random.randint(20, 100)) for _ in range(8)]
        with self._post("/v1/embeddings", {"model": self.options.embedding_model, "input": texts}) as answer:
            if answer.status_code != 200:
                answer.failure(_refusal(answer))
                return
            speed = answer.json()["usage"]["prompt_tokens"] / answer.elapsed.total_seconds()
            self.report("tokens/s", answer.headers.get("x-slotbook-tier", "waited"), speed)


def _read_stream(answer: ResponseContextManager) -> tuple[list[float], int]:
    """Returns the time at which each chunk of text came, and the number of output tokens."""
    if answer.status_code != 200:
        raise ValueError(_refusal(answer))
    times_s, tokens = [], 0
    # Despite the large size, each HTTP chunk is returned as soon as it arrives.
    for line in answer.iter_lines(chunk_size=2**16):
        if line.startswith(b"data: {"):
            chunk = json.loads(line[6:])
            if "error" in chunk:
                raise ValueError(f"broken: {chunk['error'].get('code')}")
            deltas = [choice.get("delta", {}) for choice in chunk["choices"]]
            if any(text for delta in deltas for field, text in delta.items() if field != "role"):
                times_s.append(time.perf_counter())
            tokens = (chunk.get("usage") or {}).get("completion_tokens", tokens)
    if not (times_s and tokens):
        raise ValueError("no text, or no usage")
    return times_s, tokens


def _refusal(answer: ResponseContextManager) -> str:
    """Describes a refusal by its status and code and not by its message, since locust groups failures by text."""
    try:
        return f"{answer.status_code} {answer.json()['error']['code']}"
    except (ValueError, KeyError, TypeError):
        return str(answer.status_code or "no answer")


def _text(tokens: int) -> str:
    return " ".join(random.choices(_WORDS, k=tokens))
