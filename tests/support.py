"""What tests in several folders share."""

import torch

from inflight.kernels.batch import Batch
from inflight.models.layers.cache import CacheSize

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TINY = {
    "vocab_size": 300,
    "hidden_size": 96,
    "intermediate_size": 136,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "initializer_range": 0.15,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def save_tiny_model(folder, model_type="llama", tokenizer=False, auto_class="AutoModelForCausalLM", **config):
    """Have transformers save a small random checkpoint, and return its own model as the oracle.

    With `tokenizer`, the real model's tokenizer is saved beside it, and the vocabulary fits that.
    """
    import transformers

    if tokenizer:
        transformers.AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder)
        config = {"vocab_size": 49152, **config}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **TINY | config)
    model = getattr(transformers, auto_class).from_config(config, attn_implementation="eager").eval()
    with torch.no_grad():
        for parameter in model.state_dict().values():
            if parameter.dim() == 1 or not parameter.any():  # those that start neutral would hide a mix-up
                parameter += 0.2 * torch.randn_like(parameter)
        for name, parameter in model.named_parameters():
            if name.endswith("A_log"):  # a recurrent state would start out forgetting all at once
                parameter -= 5
    model.save_pretrained(folder)
    return model


def make_batch(spans, block_tables, block_size):
    """A batch that wants every row's output. Each span is (seat, first position, token ids). Each group has a table."""

    def ints(values):
        return torch.tensor(values, dtype=torch.int32)

    seats = ints([seat for seat, _, tokens in spans for _ in tokens])
    positions = ints([first + offset for _, first, tokens in spans for offset in range(len(tokens))])
    return Batch(
        token_ids=ints([token for _, _, tokens in spans for token in tokens]),
        positions=positions,
        slots=[tables[seats, positions // block_size] * block_size + positions % block_size for tables in block_tables],
        query_starts=ints([0, *(len(tokens) for _, _, tokens in spans)]).cumsum(0).int(),
        lengths=ints([first + len(tokens) for _, first, tokens in spans]),
        seats=ints([seat for seat, _, _ in spans]),
        block_tables=block_tables,
        output_rows=ints(range(len(positions))),
    )


def make_cache(model, tables):
    """A cache in blocks of 16, and block tables for each cache group that are like `tables`, on blocks of their own."""
    layout, tables = model.cache_layout, torch.tensor(tables, dtype=torch.int32)
    cache = layout.allocate(model.kernels, CacheSize(16, tables.numel(), len(tables)))
    return cache, [tables + group * tables.numel() for group in range(len(layout.windows))]


def chain_of_references(length):
    """A schema whose compiling recurses `length` deep."""
    links = {f"d{at}": {"$ref": f"#/$defs/d{at + 1}"} for at in range(length)}
    return {"$defs": links | {f"d{length}": {"const": 1}}, "$ref": "#/$defs/d0"}
