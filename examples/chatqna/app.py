"""Answers questions about a folder of documents: embed, retrieve, rerank, generate."""

import textwrap
from contextlib import asynccontextmanager
from pathlib import Path

import aiohttp
import numpy as np
import typer
import uvicorn
from pydantic import BaseModel, Field, ValidationError
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.requests import Request
from starlette.responses import JSONResponse, StreamingResponse
from starlette.routing import Route

PASSAGE_CHARACTERS, INDEX_BATCH, RETRIEVED, KEPT = 800, 256, 4, 2


class Message(BaseModel, extra="allow"):
    content: str


class Chat(BaseModel, extra="allow"):
    messages: list[Message] = Field(min_length=1)


def read_passages(folder: Path) -> list[str]:
    files = sorted(path for path in folder.rglob("*") if path.suffix in (".md", ".txt") and path.is_file())
    texts = [" ".join(path.read_text("utf-8-sig", errors="replace").split()) for path in files]
    return [passage for text in texts for passage in textwrap.wrap(text, PASSAGE_CHARACTERS)]


def build_app(passages: list[str], embedder: str, reranker: str, generator: str) -> Starlette:
    @asynccontextmanager
    async def lifespan(app: Starlette):
        connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout()
        async with aiohttp.ClientSession(connector=connector, timeout=timeout) as app.state.http:
            starts = range(0, len(passages), INDEX_BATCH)
            app.state.index = np.concatenate([await embed(passages[start : start + INDEX_BATCH]) for start in starts])
            yield

    async def call(url: str, body: dict | None = None) -> aiohttp.ClientResponse:
        try:
            reply = await app.state.http.request("POST" if body else "GET", url, json=body)
        except aiohttp.ClientError as error:
            raise HTTPException(502, f"{url} does not answer: {error}") from None
        if not reply.ok:
            raise HTTPException(reply.status, (await reply.json())["error"]["message"])
        return reply

    async def embed(texts: list[str]) -> np.ndarray:
        reply = await call(f"{embedder}/v1/embeddings", {"input": texts, "overflow": "truncate"})
        vectors = np.array([each["embedding"] for each in (await reply.json())["data"]], np.float32)
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    async def retrieve(question: str) -> list[str]:
        nearest = np.argsort(-(app.state.index @ (await embed([question]))[0]))[:RETRIEVED]
        body = {"query": question, "documents": [passages[at] for at in nearest], "top_n": KEPT, "overflow": "truncate"}
        reply = await call(f"{reranker}/v1/rerank", body)
        return [each["document"]["text"] for each in (await reply.json())["results"]]

    async def answer(request: Request) -> StreamingResponse:
        if not request.headers.get("content-type", "").startswith("application/json"):  # a web page can post text
            raise HTTPException(422, "Send the body with 'Content-Type: application/json'.")
        try:
            chat = Chat.model_validate_json(await request.body())
        except ValidationError as error:
            raise HTTPException(422, str(error)) from None
        last = chat.messages[-1]
        found = "\n\n".join(await retrieve(last.content))
        last.content = f"{found}\n\nAnswer from the text above. {last.content}"
        reply = await call(f"{generator}/v1/chat/completions", chat.model_dump())

        async def relay():
            async with reply:  # if our client hangs up, so do we, and the generator stops
                async for chunk in reply.content.iter_any():
                    yield chunk

        return StreamingResponse(relay(), media_type=reply.content_type)

    async def models(request: Request) -> JSONResponse:
        return JSONResponse(await (await call(f"{generator}/v1/models")).json())

    async def refusal(request: Request, error: HTTPException) -> JSONResponse:
        return JSONResponse({"detail": error.detail}, error.status_code)

    routes = [Route("/v1/chat/completions", answer, methods=["POST"]), Route("/v1/models", models)]
    app = Starlette(routes=routes, exception_handlers={HTTPException: refusal}, lifespan=lifespan)
    app.add_middleware(TrustedHostMiddleware, allowed_hosts=["127.0.0.1", "localhost"])
    return app


def main(
    folder: Path,
    embedder: str = "http://127.0.0.1:8001",
    reranker: str = "http://127.0.0.1:8002",
    generator: str = "http://127.0.0.1:8000",
    port: int = 8888,
) -> None:
    """Serve a chat endpoint that answers from the .md and .txt files under FOLDER."""
    if not (passages := read_passages(folder)):
        raise typer.BadParameter(f"{folder} has no .md or .txt file with text in it.")
    uvicorn.run(build_app(passages, embedder, reranker, generator), port=port, access_log=False)


if __name__ == "__main__":
    typer.run(main)
