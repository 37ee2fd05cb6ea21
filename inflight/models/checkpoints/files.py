"""Finding a model's files, in a folder or on the Hugging Face Hub."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import partialmethod
from pathlib import Path
from typing import Any

from inflight.errors import InflightError

WEIGHTS = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"
MODELOPT_CONFIG = "hf_quant_config.json"
# Only what is read: offline, the Hub's client refuses a cached model that lacks any file that is asked for.
SMALL_FILES = [
    *("config.json", "generation_config.json", "adapter_config.json", MODELOPT_CONFIG, WEIGHTS_INDEX),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("chat_template.jinja", "additional_chat_templates/*.jinja"),
    *("modules.json", "sentence_bert_config.json", "config_sentence_transformers.json", "*[Pp]ooling*/config.json"),
]
# What a tokenizer is built from where there is no tokenizer.json.
VOCABULARY_FILES = ["tokenizer.model", "sentencepiece.bpe.model", "vocab.json", "vocab.txt", "tekken.json"]
GGUF_NAME = re.compile(r"[-_.]gguf([-_:][^/]*)?$", re.IGNORECASE)  # a file, or a repository and perhaps a variant


@dataclass(frozen=True)
class Checkpoint:
    name: str
    folder: Path  # holds the configuration and the tokenizer
    on_hub: bool

    def read_json(self, name: str, kind: type = dict) -> Any:
        """A JSON file's content, which is empty if the checkpoint has no such file."""
        path = self.folder / name
        try:
            content = json.loads(path.read_bytes()) if path.exists() else kind()
        except (OSError, ValueError) as error:
            raise InflightError(f"Cannot read {path}: {error}. Mend it or download it again.") from error
        if not isinstance(content, kind):
            raise InflightError(f"{path} does not hold a {kind.__name__}. Mend it or download it again.")
        return content

    def weight_files(self) -> list[Path]:
        """The safetensors files. They are downloaded only now, once the configuration has been accepted."""
        shards = sorted(set(self.read_json(WEIGHTS_INDEX).get("weight_map", {}).values()))
        # As in transformers, a whole file goes before shards, whose index may be left from an earlier save.
        return [self.weight_file(name) for name in (shards if shards and not self._has(WEIGHTS) else [WEIGHTS])]

    def weight_file(self, name: str) -> Path:
        with _hub_errors(self.name) if self.on_hub else nullcontext():
            return self._weights(name)

    def _has(self, name: str) -> bool:
        from huggingface_hub.errors import EntryNotFoundError

        with suppress(EntryNotFoundError, InflightError):
            return self._weights(name).exists()
        return False

    def _weights(self, name: str) -> Path:
        if self.on_hub:
            from huggingface_hub import hf_hub_download

            # A snapshot's folder is named for its commit, so the weights match the configuration.
            return Path(hf_hub_download(self.name, name, revision=self.folder.name))
        if not (self.folder / name).exists():
            raise InflightError(f"{self.folder} has no {name}. Weights load from safetensors files only: add it.")
        return self.folder / name


def open_checkpoint(model: str, revision: str | None = None) -> Checkpoint:
    folder = Path(model).expanduser()
    if GGUF_NAME.search(model) and not folder.is_dir():
        raise InflightError(_no_gguf(model))
    if folder.is_dir():
        if any(folder.glob("*.gguf")) and not any(folder.glob("*.safetensors")):
            raise InflightError(_no_gguf(model))
        if revision:
            raise InflightError(f"{model} is a folder, which has no revisions: drop --revision.")
        return Checkpoint(model, folder, on_hub=False)
    if folder.is_file():
        raise InflightError(f"{model} is a file: give the folder that holds config.json and the safetensors weights.")
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import tqdm

    silent = type("Silent", (tqdm,), {"__init__": partialmethod(tqdm.__init__, disable=True)})
    with _hub_errors(model):
        folder = Path(snapshot_download(model, revision=revision, allow_patterns=SMALL_FILES, tqdm_class=silent))
        if not (folder / "tokenizer.json").exists():
            wanted = [*SMALL_FILES, *VOCABULARY_FILES, "merges.txt"]
            snapshot_download(model, revision=folder.name, allow_patterns=wanted, tqdm_class=silent)
    return Checkpoint(model, folder, on_hub=True)


def _no_gguf(model: str) -> str:
    return (
        f"GGUF is not supported, and {model} is in that format: give the safetensors model that it was made from, "
        "with --quantization to make it smaller."
    )


@contextmanager
def _hub_errors(model: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the client lets those of its HTTP library, and of Xet, through
        raise InflightError(_explain(model, error)) from error


def _explain(model: str, error: BaseException) -> str:
    from huggingface_hub import errors

    # Whatever keeps the client from the Hub, it reports that the cache lacks the file.
    cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__ else error
    status = cause.response.status_code if isinstance(cause, errors.HfHubHTTPError) else None
    if isinstance(cause, errors.GatedRepoError):
        return f"{model} is gated: accept its terms at https://huggingface.co/{model}, then set HF_TOKEN."
    if isinstance(cause, errors.RevisionNotFoundError):
        return f"{model} has no such revision: check --revision."
    if isinstance(cause, errors.RemoteEntryNotFoundError):
        return f"{model} has no safetensors weights, or not all of them: choose a model that has them."
    if isinstance(cause, errors.HFValidationError) or status in (401, 403, 404):
        return (
            f"Cannot find the model {model!r} as a folder or on the Hugging Face Hub: "
            "check the spelling, and set HF_TOKEN if it is private."
        )
    if isinstance(cause, errors.OfflineModeIsEnabled):
        return f"{model} is no folder, the cache lacks some or all of it, and HF_HUB_OFFLINE is set: unset it once."
    if status == 429:
        return f"The Hub refuses {model} for too many requests (429): wait, or set HF_TOKEN for a higher limit."
    if status:
        return f"The Hub answers {status} for {model}: try again later."
    advice = "the disk, or set HF_HOME" if getattr(cause, "errno", None) else "the network, and try again"
    return f"Cannot download {model}: {type(cause).__name__}: {' '.join(str(cause).split()):.200}. Check {advice}."
