"""No field that a client may know is dropped: each works, is refused by name, or cannot change the answer."""

import pytest
from anthropic.types.beta import message_create_params
from openai.types import completion_create_params, embedding_create_params
from openai.types.chat import completion_create_params as chat_create_params
from openai.types.responses import response_create_params

from inflight.server.anthropic.bodies import MessagesBody
from inflight.server.common.fields import ALIASES
from inflight.server.openai.chat import ChatBody
from inflight.server.openai.completions import CompletionBody
from inflight.server.openai.encoders import EmbeddingsBody, RerankBody
from inflight.server.openai.items import ResponsesBody
from tests.server.support import CHAT, COMPLETIONS, HELLO, MESSAGES, RESPONSES

# The fields of vLLM 0.36, SGLang 1.0 and llama.cpp's server, beyond those of the protocols' owners.
SAMPLING = """top_k min_p repetition_penalty stop_token_ids ignore_eos min_tokens skip_special_tokens priority
    structured_outputs include_stop_str_in_output spaces_between_special_tokens watermarking thinking_token_budget
    request_id session_id mm_payload return_mm_kwargs mm_processor_kwargs kv_transfer_params ec_transfer_params
    vllm_xargs extra_key logit_bias seed stop presence_penalty frequency_penalty cache_salt"""
CHOICES = """use_beam_search length_penalty truncate_prompt_tokens truncation_side prompt_logprobs logprob_token_ids
    allowed_token_ids bad_words echo add_special_tokens return_tokens_as_token_ids return_token_ids stream_interval
    return_weight_versions routed_experts_prompt_start return_token_offsets repetition_detection response_format
    return_hidden_states return_routed_experts routed_experts_start_len return_cached_tokens_details json_schema regex
    return_spec_tokens_details ebnf stop_regex no_stop_trim lora_path session_params custom_params watermark rid
    custom_logit_processor images_config custom_labels guided_json guided_regex guided_choice guided_grammar
    verbose timings_per_token cache_prompt return_tokens return_progress sse_ping_interval n_predict n_indent n_keep
    n_discard n_cmpl n_cache_reuse t_max_predict_ms response_fields top_n_sigma xtc_probability xtc_threshold typical_p
    dynatemp_range dynatemp_exponent repeat_last_n repeat_penalty dry_multiplier dry_base dry_allowed_length id_slot
    dry_penalty_last_n dry_sequence_breakers mirostat mirostat_tau mirostat_eta adaptive_target adaptive_decay n_probs
    min_keep backend_sampling post_sampling_probs lora grammar grammar_lazy chat_format reasoning_format samplers
    generation_prompt parse_tool_calls chat_parser preserved_tokens grammar_triggers reasoning_control prompt_embeds
    reasoning_budget_tokens reasoning_budget_start_tag reasoning_budget_end_tag reasoning_budget_message
    max_completion_tokens"""
CHAT_ONLY = """include_reasoning add_generation_prompt continue_final_message documents chat_template media_io_kwargs
    chat_template_kwargs return_prompt_text return_prompt_token_ids return_meta_info return_input_ids_in_sglext task
    return_output_ids_in_sglext return_sampling_mask sampling_logprobs_mode return_flat_raw_output_top_logprobs thinking
    return_flat_raw_top_logprobs_b64 return_flat_raw_sampling_mask return_flat_raw_sampling_mask_b64 separate_reasoning
    stream_reasoning max_dynamic_patch min_dynamic_patch use_audio_in_video video_config doc_split_options input_ids"""
RESPONSES_ONLY = (
    "include_reasoning media_io_kwargs enable_response_messages previous_input_messages chat_template_kwargs"
)
MESSAGES_ONLY = """temperature top_p top_k cache_salt watermarking min_tokens kv_transfer_params ec_transfer_params
    vllm_xargs chat_template_kwargs mm_payload return_mm_kwargs"""
ENCODING = """cache_salt media_io_kwargs mm_processor_kwargs user truncate_prompt_tokens padding truncation_side rid
    request_id priority add_special_tokens use_activation chat_template_kwargs"""
EMBEDDING = (
    "messages chat_template embed_dtype endianness lora_path embed_overrides embed_override_token_id embd_normalize"
)
RERANKING = "query documents top_n return_documents max_tokens_per_query max_tokens_per_doc instruction"

NO_EFFECT = {
    "accounting, routing and storage": """metadata store service_tier safety_identifier request_id rid session_id
        custom_labels access_programs storage_routing inference_geo user_profile_id workspace_id billing_policy betas
        fallback_credit_token server_timeout_minutes id_slot""",
    "speed": """prediction prompt_cache_key prompt_cache_options prompt_cache_retention cache_control cache_prompt speed
        n_cache_reuse backend_sampling stream_interval sse_ping_interval""",
    "reports beside the answer": """verbose timings_per_token return_progress diagnostics return_weight_versions
        return_cached_tokens_details return_spec_tokens_details""",
    "only with media": """mm_payload return_mm_kwargs mm_processor_kwargs media_io_kwargs images_config video_config
        max_dynamic_patch min_dynamic_patch use_audio_in_video doc_split_options""",
    "only with what is refused or absent": """background_options max_tool_calls routed_experts_prompt_start n_keep
        routed_experts_start_len n_discard xtc_threshold dynatemp_exponent dry_base dry_allowed_length mirostat_tau
        dry_penalty_last_n dry_sequence_breakers mirostat_eta adaptive_decay reasoning_control sampling_logprobs_mode
        return_flat_raw_top_logprobs_b64 return_flat_raw_sampling_mask_b64 embed_override_token_id
        spaces_between_special_tokens truncation_side""",
}
KNOWN = {
    ChatBody: (chat_create_params.CompletionCreateParamsBase, SAMPLING, CHOICES, CHAT_ONLY),
    CompletionBody: (completion_create_params.CompletionCreateParamsBase, SAMPLING, CHOICES),
    ResponsesBody: (response_create_params.ResponseCreateParamsBase, SAMPLING, RESPONSES_ONLY),
    MessagesBody: (message_create_params.MessageCreateParamsBase, MESSAGES_ONLY),
    EmbeddingsBody: (embedding_create_params.EmbeddingCreateParams, ENCODING, EMBEDDING),
    RerankBody: (None, ENCODING, RERANKING),
}
REQUESTS = {
    ChatBody: (CHAT, {"messages": HELLO, "max_tokens": 1}),
    CompletionBody: (COMPLETIONS, {"prompt": "Go", "max_tokens": 1}),
    ResponsesBody: (RESPONSES, {"input": "Go", "max_output_tokens": 1}),
    MessagesBody: (MESSAGES, {"messages": HELLO, "max_tokens": 1}),
}


@pytest.mark.parametrize("kind", KNOWN)
def test_every_known_field_is_accounted_for(kind):
    """A newer SDK's field fails this, until it has a place."""
    owners, *others = KNOWN[kind]
    known = {*getattr(owners, "__annotations__", ()), *" ".join(others).split()}
    handled = kind.model_fields.keys() | kind.unsupported.keys()
    handled |= {alias for alias, path in kind.aliases.items() if path.partition(".")[0] in handled}
    assert known - handled - set(" ".join(NO_EFFECT.values()).split()) == set()


@pytest.mark.parametrize("kind", REQUESTS)
def test_each_refused_field_is_named_unless_it_asks_for_nothing(paced, kind):
    path, body = REQUESTS[kind]
    for name in kind.unsupported.keys() - kind.model_fields.keys():
        assert paced.refusal(path, **body, **{name: 7})["message"].startswith(f"{name} is not supported: ")
        for value in kind.neutral.get(name, (False, 0, {}, [], "")):
            paced.post(path, **body, **{name: value})


@pytest.mark.parametrize(
    ("kind", "body"), [(EmbeddingsBody, {"input": "a"}), (RerankBody, {"query": "a", "documents": ["b"]})]
)
def test_encoders_refuse_theirs(kind, body):
    for name in kind.unsupported:
        with pytest.raises(ValueError, match=f"{name} is not supported"):
            kind.model_validate(body | {name: 7})


def test_every_alias_leads_to_a_field():
    for alias, path in ALIASES.items():
        value = {"structured_outputs.json": {"const": 1}, "structured_outputs.choice": ["1"]}.get(path, "1")
        found = ChatBody.model_validate({"messages": HELLO, alias: value}).model_dump(by_alias=True, exclude_unset=True)
        assert found.keys() == {"messages", path.partition(".")[0]} and found[path.partition(".")[0]]
