"""A request's `model` chooses an adapter, on every route."""

import json

import anthropic
import openai
import pytest
import transformers

from tests.adapters.support import logprobs_of, save_adapter
from tests.server.support import HELLO, Server

TEMPLATE = "{% for each in messages %}Q: {{ each.content }}\n{% endfor %}A:"


@pytest.mark.filterwarnings("ignore:deprecated")  # the completions API
def test_every_route_serves_the_adapter_that_it_names_with_that_one_s_template(tiny_chat_model, tmp_path):
    base = transformers.AutoModelForCausalLM.from_pretrained(tiny_chat_model)
    tokenizer, oracles = transformers.AutoTokenizer.from_pretrained(tiny_chat_model), {"base": base}
    for seed, name in enumerate(("sql", "org/chat")):
        oracles[name] = save_adapter(base, tmp_path / str(seed), seed, target_modules="all-linear", lora_alpha=16)
    (tmp_path / "1/chat_template.jinja").write_text(TEMPLATE)
    (tmp_path / "1/tokenizer_config.json").write_text('{"eos_token": "."}')
    modules = f"sql={tmp_path / '0'}", json.dumps({"name": "org/chat", "path": str(tmp_path / "1")})
    flags = "--served-model-name", "base", "--enable-lora", "--max-loras", 1, "--lora-modules", *modules
    with Server(tiny_chat_model, "--backend", "reference", *flags) as server:
        client, texts = server.openai, set()
        assert {each.id: each.model_extra.get("parent") for each in client.models.list()} == {
            "base": None,
            "sql": "base",
            "org/chat": "base",
        }
        assert client.models.retrieve("org/chat").root == str(tmp_path / "1")
        for name, oracle in oracles.items():
            template = TEMPLATE if name == "org/chat" else None
            prompt = tokenizer.apply_chat_template(HELLO, chat_template=template, add_generation_prompt=True).input_ids
            assert server.post("/tokenize", model=name, messages=HELLO)["tokens"] == prompt
            greedy = {"model": name, "extra_body": {"temperature": 0}}
            (scored,) = client.completions.create(prompt=prompt, max_tokens=0, echo=True, logprobs=0, **greedy).choices
            assert scored.logprobs.token_logprobs[1:] == pytest.approx(logprobs_of(oracle, prompt), abs=1e-3)
            text = client.completions.create(prompt=prompt, max_tokens=4, **greedy).choices[0].text
            chat = client.chat.completions.create(messages=HELLO, max_tokens=4, **greedy)
            response = client.responses.create(input="Hello", max_output_tokens=4, **greedy)
            with anthropic.Anthropic(base_url=server.url, api_key="none") as other:
                message = other.messages.create(messages=HELLO, max_tokens=4, **greedy)
            answers = chat.choices[0].message.content, response.output_text, message.content[0].text
            assert {each.strip() for each in answers} == {text.strip()}
            assert {chat.model, response.model, message.model} == {name}
            texts.add(text)
            dot = {tokenizer.convert_tokens_to_ids("."): 100}
            (ended,) = client.completions.create(prompt="Hi", max_tokens=2, logit_bias=dot, **greedy).choices
            assert ended.finish_reason == ("stop" if template else "length")
        assert len(texts) == 3
        assert {each.get("adapter") for each in server.logged("arrived")} == {None, "sql", "org/chat"}
        with pytest.raises(openai.NotFoundError, match=r"'sq1' does not exist here\. This server has: base, sql, org"):
            client.completions.create(model="sq1", prompt="Hi")
