"""Request fields of OpenAI, Anthropic, vLLM, SGLang and llama.cpp that would change an answer, and that we lack.

A body that declares one of these names has it. For the other bodies it is a 400, unless its value asks for nothing.
"""

from typing import Any

STATELESS = "this server stores nothing, so resend the whole history"


def _refused(names_by_advice: dict[str, str]) -> dict[str, str]:
    return {name: advice for advice, names in names_by_advice.items() for name in names.split()}


REFUSED = _refused(
    {
        STATELESS: "previous_response_id conversation previous_input_messages session_params thread resumption",
        "use tools and tool_choice": "functions function_call",
        "this server takes and gives only text": "audio modalities image prompt_embeds embed_overrides",
        "this server fetches and runs nothing": "web_search_options mcp_servers container moderation",
        "wait for the answer, or stream it": "background",
        "say so in the prompt": "verbosity n_indent task",
        "shorten the prompt yourself": "truncate_prompt_tokens context_management compaction",
        "put the model's own fill-in-the-middle tokens in the prompt": "suffix",
        "ask for n choices with logprobs, and pick one": "best_of use_beam_search length_penalty",
        "use temperature, top_k, top_p or min_p": "typical_p top_n_sigma xtc_probability dynatemp_range mirostat "
        "adaptive_target min_keep samplers",
        "use the penalties, which count all tokens": "dry_multiplier repeat_last_n repetition_detection",
        "use logit_bias or bad_words": "logits_processors custom_logit_processor custom_params vllm_xargs",
        "use stop or max_tokens": "stop_regex t_max_predict_ms n_predict",
        "use logprobs, on chat or completions": "logprobs top_logprobs prompt_logprobs logprob_token_ids n_probs "
        "post_sampling_probs",
        "use return_token_ids, on chat or completions": "return_token_ids return_tokens return_prompt_token_ids "
        "return_tokens_as_token_ids return_input_ids_in_sglext return_output_ids_in_sglext",
        "this server does not report it": "return_hidden_states return_routed_experts return_sampling_mask "
        "return_token_offsets return_prompt_text return_meta_info enable_response_messages response_fields "
        "return_flat_raw_output_top_logprobs return_flat_raw_sampling_mask",
        "use /v1/completions": "echo input_ids add_special_tokens generation_prompt",
        "a grammar holds for the whole answer": "grammar_lazy grammar_triggers guided_whitespace_pattern",
        "use skip_special_tokens": "preserved_tokens",
        "start the server with --chat-template": "chat_template",
        "put it in chat_template_kwargs": "documents",
        "thinking is split out, and streamed": "separate_reasoning stream_reasoning reasoning_format",
        "only a chat has thinking, with the model's own markers": "thinking_token_budget reasoning_budget_message "
        "reasoning_budget_start_tag reasoning_budget_end_tag",
        "the format of calls comes from the chat template": "chat_format chat_parser parse_tool_calls",
        "choose a model by its name": "lora lora_path fallbacks",
        "this server has no such feature": "watermark watermarking kv_transfer_params ec_transfer_params",
    }
)
REFUSED_BY_ENCODERS = _refused(
    {
        "give texts": "messages embed_overrides",
        "put it in the text": "instruction chat_template chat_template_kwargs",
        "use overflow": "truncation_side max_tokens_per_query max_tokens_per_doc padding",
        "the checkpoint decides that": "add_special_tokens use_activation normalize embd_normalize",
        "vectors are little-endian float32": "embed_dtype endianness",
        "choose a model by its name": "lora_path",
    }
)
# The values that ask for nothing, where those are not simply false, zero and empty.
NEUTRAL: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("best_of", "length_penalty", "typical_p"), (1,)),
    **dict.fromkeys(("top_n_sigma", "t_max_predict_ms"), (-1, 0)),
    **dict.fromkeys(("adaptive_target", "n_predict", "repeat_last_n", "thinking_token_budget"), (-1,)),
    **dict.fromkeys(("separate_reasoning", "stream_reasoning", "parse_tool_calls"), (True,)),
    **dict.fromkeys(("use_activation", "normalize"), (True,)),
    "min_keep": (0, 1),
    "modalities": (["text"],),
    "verbosity": ("medium",),
    "reasoning_format": ("auto", "deepseek"),
    "context_management": ({}, {"edits": []}, {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}),
    "truncation_side": ("right",),
    "padding": (False, "do_not_pad"),
    "embd_normalize": (2,),
    "embed_dtype": ("float32",),
    "endianness": ("native", "little"),
}
# Other servers' names for what we have.
ALIASES = {
    **dict.fromkeys(("guided_json", "json_schema"), "structured_outputs.json"),
    **dict.fromkeys(("guided_regex", "regex"), "structured_outputs.regex"),
    **dict.fromkeys(("guided_grammar", "grammar", "ebnf"), "structured_outputs.grammar"),
    **dict.fromkeys(("reasoning_budget_tokens", "thinking_budget_tokens"), "thinking_token_budget"),
    "guided_choice": "structured_outputs.choice",
    "repeat_penalty": "repetition_penalty",
    "n_cmpl": "n",
    "no_stop_trim": "include_stop_str_in_output",
    "extra_key": "cache_salt",
}
