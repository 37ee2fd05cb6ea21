"""POST /v1/embeddings and /v1/rerank."""

import base64
from abc import abstractmethod
from dataclasses import asdict
from functools import partial
from typing import Literal

import numpy as np
from pydantic import Field
from starlette.requests import Request
from starlette.responses import Response

from inflight.engine.frontend.encoders import Embedding, EncoderFrontend, Encoding, Overflow
from inflight.engine.frontend.frontend import RequestOptions
from inflight.engine.outputs import Output
from inflight.server.common.bodies import Body, QueuedBody, ShortList
from inflight.server.common.fields import NEUTRAL, REFUSED_BY_ENCODERS
from inflight.server.common.service import Service
from inflight.server.http import Json, JsonResponse, Route, ending_with_client, new_id
from inflight.server.openai.completions import Prompts, listed_prompts

WINDOW_BYTES = 2048


class EncoderBody(QueuedBody):
    unsupported = REFUSED_BY_ENCODERS
    neutral = NEUTRAL | {"add_special_tokens": (True,)}
    overflow: Overflow = "refuse"
    # Other servers' ways to ask for truncation. The second also names a length, or -1 for the window.
    truncate: bool = False
    truncate_prompt_tokens: int = Field(0, ge=-1)

    def frontend(self, service: Service, options: RequestOptions) -> EncoderFrontend:
        overflow = "truncate" if self.truncate or self.truncate_prompt_tokens else self.overflow
        window_bytes = self.window_bytes(service.engine.frontend.config.width)

        def check_size(windows: int, tokens: int) -> None:
            service.check_limit("max_request_tokens", tokens, "The number of tokens so far", "input")
            service.check_limit(
                "max_answer_bytes", windows * window_bytes, "The answer's size in bytes so far", "input"
            )

        return EncoderFrontend(
            service.engine.frontend, overflow, options, max(self.truncate_prompt_tokens, 0), check_size
        )

    def window_bytes(self, width: int) -> int:
        """What each window adds to the answer while it is made."""
        return WINDOW_BYTES

    @abstractmethod
    def encoding(self, service: Service, options: RequestOptions) -> Encoding: ...

    @abstractmethod
    def answer(self, encoding: Encoding, outputs: list[Output]) -> Json: ...


class EmbeddingsBody(EncoderBody):
    input: Prompts
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None

    def encoding(self, service: Service, options: RequestOptions) -> Encoding:
        inputs = listed_prompts(self.input, "input")
        service.check_limit("max_prompts", len(inputs), "The number of inputs", "input")
        return self.frontend(service, options).embed(inputs, self.dimensions)

    def window_bytes(self, width: int) -> int:
        return WINDOW_BYTES + width * (6 if self.encoding_format == "base64" else 20)

    def answer(self, encoding: Encoding, outputs: list[Output]) -> Json:
        return {"object": "list", "data": map(self._item, encoding.embeddings(outputs))}

    def _item(self, found: Embedding) -> Json:
        values = np.asarray(found.vector, "<f4")
        embedding = base64.b64encode(values.data).decode() if self.encoding_format == "base64" else values.tolist()
        window = {"window": found.window} if self.overflow == "split" else {}
        return {"object": "embedding", "index": found.input, **window, "embedding": embedding}


class Document(Body):
    text: str


class RerankBody(EncoderBody):
    query: str
    documents: ShortList[str | Document]
    top_n: int | None = None
    return_documents: bool = True

    def texts(self) -> list[str]:
        return [each if isinstance(each, str) else each.text for each in self.documents]

    def encoding(self, service: Service, options: RequestOptions) -> Encoding:
        service.check_limit("max_prompts", len(self.documents), "The number of documents", "documents")
        # To vLLM's clients, a top_n of 0 means all.
        return self.frontend(service, options).rerank(self.query, self.texts(), self.top_n or None)

    def answer(self, encoding: Encoding, outputs: list[Output]) -> Json:
        texts, results = self.texts(), []
        for index, score in encoding.ranking(outputs):
            document = {"document": {"text": texts[index]}} if self.return_documents else {}
            results.append({"index": index, **document, "relevance_score": score})
        return {"results": results}


def routes(service: Service) -> list[Route]:
    bodies: dict[str, type[EncoderBody]] = {"/v1/embeddings": EmbeddingsBody, "/v1/rerank": RerankBody}
    bodies |= dict.fromkeys(("/rerank", "/v2/rerank"), RerankBody)  # for Jina's and Cohere's clients
    return [Route("POST", path, partial(_respond, service, body), body) for path, body in bodies.items()]


async def _respond(service: Service, kind: type[EncoderBody], request: Request) -> Response:
    raw, caller, answer_id = await request.body(), request.scope["caller"], new_id("enc-")

    def prepare() -> tuple[EncoderBody, Encoding]:
        body = service.parse(kind, raw)
        return body, body.encoding(service, service.request_options(body, caller, answer_id))

    body, encoding = await service.engine.off_loop(len(raw), prepare)
    outputs: list[Output] = []
    # However many windows the inputs were split into, a request takes no more of the queue than any other may.
    wave = service.settings.max_prompts
    for first in range(0, len(encoding.choices), wave):
        choices = encoding.choices[first : first + wave]
        call = service.engine.submit(choices) if first else service.submit(choices)
        with ending_with_client(request.receive, call.abort):
            while batch := await call.read():
                outputs += batch
                for output in batch:
                    service.metrics.finished(caller.arrival, encoding.choices[output.index], output)

    def respond() -> Response:
        tokens, last = sum(len(each.tokens) for each in encoding.windows), outputs[-1].timings
        about = {"id": answer_id, "model": body.model or service.settings.model_names[0]}
        totals = {"usage": {"prompt_tokens": tokens, "total_tokens": tokens}, "timings": last and asdict(last)}
        return JsonResponse(about | body.answer(encoding, outputs) | totals)

    return await service.engine.off_loop(len(outputs) * len(outputs[0].vector), respond)
