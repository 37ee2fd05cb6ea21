"""Text to tokens, and tokens to bytes."""

import itertools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from inflight.engine.frontend.formats import markers_among
from inflight.errors import InflightError, RequestError
from inflight.models.checkpoints.files import VOCABULARY_FILES, Checkpoint

TOKENIZER_FILES = ("tokenizer.json", *VOCABULARY_FILES)
BYTE_LEVEL = re.compile(rb'"type":\s*"ByteLevel"')
# Tokenizing takes hundreds of bytes for each token, so a long text is read in slices. Each is read with the text around
# it, by which its first and last tokens come out as in the whole text.
SLICE_CHARACTERS, MARGIN_CHARACTERS = 1 << 15, 1 << 10


class Pieces(dict[int, bytes]):
    """The bytes that each token adds to a text, worked out when first asked for."""

    def __init__(self, spell: Callable[[int], bytes]) -> None:
        self._spell = spell

    def __missing__(self, token: int) -> bytes:
        self[token] = piece = self._spell(token)
        return piece


class Tokenizer:
    """A checkpoint's tokenizer. Any thread may call it."""

    def __init__(self, folder: Path | str) -> None:
        from transformers.convert_slow_tokenizer import bytes_to_unicode  # takes seconds

        try:
            self.pretrained = _load(Path(folder))
            self._backend = self.pretrained.backend_tokenizer
        except Exception as error:  # tokenizers raises bare Exceptions
            reason = " ".join(str(error).split())[:300]
            raise InflightError(f"Cannot load the tokenizer in {folder}; check its files: {reason}") from error
        self._backend.no_truncation()
        self._backend.no_padding()
        added = self._backend.get_added_tokens_decoder()
        # Special tokens have no text in an answer, but for the markers. To llguidance any added <...> is special.
        special = {it.content: token for token, it in added.items() if it.special or re.fullmatch("<.*>", it.content)}
        self.markers = {name: special[name] for name in sorted(markers_among(special))}
        self.longest_token = max(map(len, self._backend.get_vocab()))  # in characters
        self.pieces = Pieces(self._piece)
        self._silent = {token for token, each in added.items() if each.special and each.content not in self.markers}
        self._byte_of = {letter: byte for byte, letter in bytes_to_unicode().items()}
        self._anchor = self.encode("a", special_tokens=False)
        self._anchor_text = self.decode(self._anchor)

    def encode(self, text: str, special_tokens: bool = True) -> list[int]:
        """`special_tokens` adds those that the model expects around a text, such as BOS."""
        _check_is_text(text)
        # Unlike `encode`, the batch call lets other threads run.
        return list(self._backend.encode_batch_fast([text], add_special_tokens=special_tokens)[0].ids)

    def encode_in_slices(self, text: str) -> Iterator[list[int]]:
        """Without special tokens, in little memory, and only as far as the caller reads."""
        if len(text) <= SLICE_CHARACTERS:
            yield self.encode(text, special_tokens=False)
            return
        _check_is_text(text)
        for start in range(0, len(text), SLICE_CHARACTERS):
            before = min(start, MARGIN_CHARACTERS)
            around = text[start - before : start + SLICE_CHARACTERS + MARGIN_CHARACTERS]
            (found,) = self._backend.encode_batch([around], add_special_tokens=False)
            own = range(before, before + SLICE_CHARACTERS + (len(text) == start + SLICE_CHARACTERS))
            yield [token for token, (at, _) in zip(found.ids, found.offsets, strict=True) if at in own]

    def surely_longer(self, text: str, tokens: int) -> bool:
        """Whether a text has more `tokens`, for one so long that it should not be encoded to find out."""
        if len(text) <= max(SLICE_CHARACTERS, tokens // 4):
            return False
        counts = itertools.accumulate(map(len, self.encode_in_slices(text)))
        return any(count > tokens + number for number, count in enumerate(counts))  # each seam may add one

    def decode(self, tokens: Sequence[int]) -> str:
        """The text of `tokens`, special ones spelt out."""
        return str(self._backend.decode_batch([tokens], skip_special_tokens=False)[0])

    def spelling(self, token: int) -> bytes:
        """A token's bytes, or a special token's name."""
        return self.pieces[token] or self.decode([token]).encode()

    def opening_piece(self, token: int) -> bytes:
        """A token's bytes at the very start of a text, where SentencePiece drops a space."""
        piece = self.pieces[token]
        return (
            piece[1:] if piece.startswith(b" ") and not self.decode([token]).encode().startswith(piece[:2]) else piece
        )

    def render(self, template: str | None, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any]) -> str:
        try:
            return str(
                self.pretrained.apply_chat_template(messages, chat_template=template, tokenize=False, **variables)
            )
        except Exception as error:  # a template is a program, and can raise anything
            raise RequestError(f"The chat template refused the messages: {error!s:.300}", "messages") from error

    def to_json(self) -> str:
        return str(self._backend.to_str())

    def _piece(self, token: int) -> bytes:
        if token in self._silent:
            return b""
        # After another token, so that a leading space is kept.
        text = str(self._backend.decode([*self._anchor, token], False)).removeprefix(self._anchor_text)
        if "\ufffd" not in text:
            return text.encode()
        name = self._backend.id_to_token(token)  # part of a character, which only the vocabulary can spell
        if byte := re.fullmatch("<0x(..)>", name):
            return bytes.fromhex(byte[1])
        return text.encode() if "\ufffd" in name else bytes(self._byte_of[letter] for letter in name)


def _load(folder: Path) -> Any:
    from tokenizers.decoders import ByteLevel
    from transformers import AutoTokenizer, TokenizersBackend
    from transformers.integrations.mistral.tokenizer import convert_tekken_tokenizer

    file = folder / "tokenizer.json"
    if not file.exists() and (folder / "tekken.json").exists():
        given = Checkpoint(str(folder), folder, on_hub=False).read_json("tokenizer_config.json")
        converted = convert_tekken_tokenizer(str(folder / "tekken.json"), given.get("chat_template"))
        converted.add_bos_token = True  # as Mistral's own library does
        return converted
    # Otherwise, with mistral-common installed, a Mistral model gets a tokenizer of another interface.
    named = AutoTokenizer.from_pretrained(folder, trust_remote_code=False, mistral_format=False)
    if type(named) is TokenizersBackend or not file.exists():
        return named
    if not isinstance(named.backend_tokenizer.decoder, ByteLevel) and not BYTE_LEVEL.search(file.read_bytes()):
        return named
    # A named class takes only the vocabulary from the file, and splits text in its own way. For byte-level vocabularies
    # that is often not the model's: DeepSeek's distilled Llamas lose their spaces, and SmolLM2 its rule for digits.
    written = TokenizersBackend.from_pretrained(folder)
    for role, token in named.special_tokens_map.items():
        if getattr(written, role, None) is None and written.backend_tokenizer.token_to_id(token) is not None:
            setattr(written, role, token)  # the class's default, as GPT-2's files name none
    return written


def _check_is_text(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise RequestError("The prompt has a lone surrogate, which is not text.", "prompt") from None
