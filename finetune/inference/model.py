"""The model object that `finetune.load` returns."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import Any

import numpy as np
import torch
from torch import Tensor

from finetune.core import hardware
from finetune.core.distributed import DistributedContext
from finetune.core.errors import UserError
from finetune.data.tokenization import Tokenizer
from finetune.engine.generation import (
    Completion,
    Conversation,
    GenerationEngine,
    Request,
    SamplingConfig,
    derive_request_seed,
)
from finetune.engine.merging import get_default_dtype
from finetune.engine.model_builder import build_model
from finetune.engine.model_source import ModelSource
from finetune.engine.parallel import ParallelConfig
from finetune.engine.source_lookup import attach_adapter, open_source
from finetune.inference.prompts import Prompt, PromptBuilder, is_single_prompt
from model.formats.json_file import Json
from model.formats.lazy_tensors import get_dtype_name
from model.packed_batch import PackedBatch

# Between calls, a GPU keeps a cache of up to this size, so that its graphs need no new capture.
_MAX_IDLE_CACHE_BYTES = 2**30


def open_adapted_source(name: str, lora_path: str | None) -> ModelSource:
    """Open the source `name`, with the adapter at `lora_path` if that is set."""
    source = open_source(name)
    return attach_adapter(source, lora_path) if lora_path else source


class Model:
    """A model on one device, for text generation and logits.

    Attributes:
        dtype: The dtype of the weights. With `dtype="auto"`, a float32 source remains float32.
        note: A message that says which checkpoint of a run was selected, or None.
        prompt_builder: Applies the system prompt and the row format of the source's run.
    """

    def __init__(
        self,
        source: ModelSource,
        device: str,
        dtype: str,
        prompt_builder: PromptBuilder | None = None,
    ) -> None:
        self._source = source
        self.prompt_builder = prompt_builder or PromptBuilder(source)
        self.note = source.note
        distributed = DistributedContext(torch.device(hardware.choose_device(device)))
        if dtype == "auto" and get_default_dtype(source) == torch.float32:
            dtype = "float32"
        dtype_name = hardware.choose_dtype(dtype, distributed.device, source.config)
        self.dtype = hardware.DTYPES[dtype_name]
        weights, lora_config = source.load_unmerged_weights(self.dtype)
        self._parallel_model = build_model(
            source.config, weights, distributed, ParallelConfig(self.dtype), lora_config
        )
        self._engine = GenerationEngine(self._parallel_model, max_idle_bytes=_MAX_IDLE_CACHE_BYTES)
        self._is_adapter_enabled = True
        self._conversation: Conversation | None = None

    def base(self) -> "Model":
        """Return the model that the adapter was trained on.

        It shares this model's weights, unless the adapter has trained embeddings.
        """
        source = self._source
        if not source.base_source or not source.adapter:
            raise UserError(f"{source.name} is a full model, so it has no separate base model.")
        if source.adapter.config.train_embeddings:
            device = self._parallel_model.distributed.device
            # The base model cannot read the run's prompts if they contain added tokens.
            has_same_vocabulary = source.config.vocab_size == source.base_source.config.vocab_size
            builder = self.prompt_builder if has_same_vocabulary else None
            return Model(source.base_source, device.type, get_dtype_name(self.dtype), builder)
        base_model = copy.copy(self)
        base_model._is_adapter_enabled = False
        base_model._conversation = None
        return base_model

    def for_one_conversation(self) -> "Model":
        """Return a model that shares these weights and keeps its KV cache between calls.

        A prompt then computes only the tokens after its common prefix with the previous call. The
        returned model supports one caller at a time.
        """
        conversation_model = copy.copy(self)
        conversation_model._conversation = Conversation()
        return conversation_model

    @property
    def tokenizer(self) -> Tokenizer:
        """The model's tokenizer, which is loaded on first use."""
        return self.prompt_builder.tokenizer

    @torch.no_grad()
    def logits(self, token_ids: Sequence[int] | Sequence[Sequence[int]] | Tensor) -> Tensor:
        """Return float32 logits: (tokens, vocab_size), or (sequences, tokens, vocab_size)."""
        ids = np.asarray(token_ids.cpu() if isinstance(token_ids, Tensor) else token_ids)
        vocab_size = self._source.config.vocab_size
        _validate_token_ids(ids, vocab_size)
        transformer = self._parallel_model.model
        packed = PackedBatch.from_sequences(list(ids.reshape(-1, ids.shape[-1])))
        hidden = transformer(packed, adapted=self._is_adapter_enabled)
        return transformer.compute_logits(hidden).view(*ids.shape, vocab_size)

    def generate(
        self,
        prompt: Prompt | Sequence[Prompt],
        system: str | None = None,
        max_tokens: int = 256,
        temperature: float = 0.0,
        *,
        top_p: float = 1.0,
        seed: int | None = None,
        tools: list[Json] | None = None,
        raw: bool = False,
        first_index: int = 0,
    ) -> Any:
        """Return the completion of a prompt, or a list of completions for a list of prompts.

        Args:
            prompt: Text, a list of messages, a data row as a dict, or a list of any of these. A
                final assistant message is a reference answer, and is removed.
            system: Replaces each prompt's system message, which defaults to the run's
                `data.system`. An empty string removes it.
            max_tokens: The maximum number of tokens to generate per prompt.
            temperature: The sampling temperature. 0 selects greedy decoding.
            top_p: The probability mass for nucleus sampling.
            seed: Each prompt's tokens depend only on this value and the prompt's index.
            tools: Tool definitions in OpenAI's format.
            raw: Continue text without applying the chat template. This is also what a model
                without a chat template does.
            first_index: The index of the first prompt. To split a list over several calls, set it
                to each call's offset in the list.
        """
        is_single = is_single_prompt(prompt)
        prompts: Any = [prompt] if is_single else prompt
        options: Json = {"top_p": top_p, "seed": seed, "tools": tools, "raw": raw}
        texts = list(
            self.iterate_completions(
                prompts, system, max_tokens, temperature, first_index=first_index, **options
            )
        )
        return texts[0] if is_single else texts

    def iterate_completions(
        self,
        prompts: Sequence[Prompt],
        system: str | None = None,
        max_tokens: int = 256,
        temperature: float = 0.0,
        *,
        top_p: float = 1.0,
        seed: int | None = None,
        tools: list[Json] | None = None,
        raw: bool = False,
        first_index: int = 0,
    ) -> Iterator[str]:
        """Yield the results of `generate` in order, each as soon as it is complete."""
        encoded_prompts = [
            self.prompt_builder.encode_prompt(item, system, tools, raw) for item in prompts
        ]
        sampling = SamplingConfig(temperature, top_p)
        finished: dict[int, Completion] = {}
        next_index = 0
        for updated in self._stream_tokens(
            encoded_prompts, max_tokens, sampling, seed, first_index
        ):
            finished.update((item.index, item) for item in updated if item.finish_reason)
            while next_index in finished:
                yield self._decode_completion(finished.pop(next_index))
                next_index += 1

    def stream(
        self,
        prompt: Prompt,
        system: str | None = None,
        max_tokens: int = 256,
        temperature: float = 0.0,
        *,
        top_p: float = 1.0,
        seed: int | None = None,
        tools: list[Json] | None = None,
        raw: bool = False,
    ) -> Iterator[str]:
        """Yield the completion of one prompt incrementally. The arguments are as in `generate`."""
        prompt_ids = self.prompt_builder.encode_prompt(prompt, system, tools, raw)
        sampling = SamplingConfig(temperature, top_p)
        text = ""
        yielded_length = 0
        for (completion,) in self._stream_tokens([prompt_ids], max_tokens, sampling, seed):
            text = self._decode_completion(completion)
            # A token can end inside a UTF-8 sequence, which decodes as U+FFFD until it is complete.
            complete_text = text.rstrip("\ufffd")
            yield complete_text[yielded_length:]
            yielded_length = max(yielded_length, len(complete_text))
        yield text[yielded_length:]

    def _stream_tokens(
        self,
        prompts: list[list[int]],
        max_tokens: int,
        sampling: SamplingConfig,
        seed: int | None,
        first_index: int = 0,
    ) -> Iterator[list[Completion]]:
        requests = [
            Request(prompt, max_tokens, derive_request_seed(seed, index))
            for index, prompt in enumerate(prompts, first_index)
        ]
        stop_ids = self.tokenizer.stop_ids
        updates = self._engine.stream(
            requests,
            sampling,
            lambda completion: completion.tokens[-1] in stop_ids,
            adapted=self._is_adapter_enabled,
            conversation=self._conversation,
        )
        with closing(updates):
            for updated in updates:
                if any(completion.finish_reason == "non_finite" for completion in updated):
                    raise UserError(_describe_non_finite_logits(sampling.temperature, self.dtype))
                yield updated

    def _decode_completion(self, completion: Completion) -> str:
        stop_ids = self.tokenizer.stop_ids
        return self.tokenizer.decode([item for item in completion.tokens if item not in stop_ids])


def _describe_non_finite_logits(temperature: float, dtype: torch.dtype) -> str:
    remedies = ["check that the weights are finite"]
    if dtype == torch.float16:
        remedies.insert(0, "use dtype=float32")
    if 0 < temperature < 1e-6:
        remedies = ["use temperature=0 for greedy decoding"]
    return (
        f"the logits are not finite with temperature={temperature} and "
        f"dtype={get_dtype_name(dtype)}: {', or '.join(remedies)}."
    )


def _validate_token_ids(ids: np.ndarray, vocab_size: int) -> None:
    requirement = f"token_ids must be integers from 0 to {vocab_size - 1}"
    if not ids.size:
        raise UserError(f"{requirement}, got an empty sequence.")
    if ids.dtype.kind not in "iu":
        raise UserError(f"{requirement}, got dtype {ids.dtype}.")
    if ids.min() < 0 or ids.max() >= vocab_size:
        raise UserError(f"{requirement}, got values from {ids.min()} to {ids.max()}.")
