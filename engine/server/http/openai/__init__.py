"""OpenAI's API: chat completions, completions and models."""

import time
from functools import partial

from engine.server.access import Role
from engine.server.generation import Generator
from engine.server.http.calls import Call, Endpoint, Reply, json_reply, read_body
from engine.server.http.openai.bodies import parse_chat, parse_completion
from engine.server.http.openai.choices import ChatBuilder, CompletionBuilder
from engine.server.http.openai.completions import CompletionShape
from engine.server.http.responder import Responder
from engine.text.errors import RequestError


def routes(generator: Generator) -> dict[str, Endpoint]:
    name = generator.model_name
    fixed = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "draftgraph"}
    # Anthropic's clients ask at the same path, and read these.
    fixed |= {"type": "model", "display_name": name, "lifecycle": "active"}
    fixed |= {"created_at": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())}

    def card() -> dict[str, object]:
        context = generator.jobs.bundle.spec.max_context  # a deploy may change it
        return fixed | {"max_model_len": context, "max_input_tokens": context - 1}

    async def generate(chat: bool, http: Call, role: Role) -> None:
        raw, arrived = await read_body(http), time.monotonic()
        parse = parse_chat if chat else parse_completion
        jobs, options = await generator.reader.read(parse, raw, len(raw))
        builder = (ChatBuilder if chat else CompletionBuilder)(
            generator.jobs, options, jobs[0].stream, name
        )
        await Responder(generator, CompletionShape(options, builder)).run(http, jobs, arrived)

    async def models(http: Call, role: Role) -> Reply:
        page = {"has_more": False, "first_id": name, "last_id": name}
        return json_reply({"object": "list", "data": [card()], **page})

    async def model(http: Call, role: Role) -> Reply:
        if http.path.removeprefix("/v1/models/").strip("/") != name.strip("/"):
            raise RequestError("not_found", f"the model here is {name}", "model")
        return json_reply(card())

    return {
        "/v1/chat/completions": Endpoint("POST", partial(generate, True)),
        "/v1/completions": Endpoint("POST", partial(generate, False)),
        "/v1/models": Endpoint("GET", models),
        "/v1/models/": Endpoint("GET", model),
    }
