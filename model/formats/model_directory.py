"""A model directory in Hugging Face's or Mistral's layout."""

from pathlib import Path

import torch

from model.config import ModelConfig
from model.errors import ModelError
from model.formats import hf, mistral
from model.formats.json_file import read_json
from model.formats.lazy_tensors import Tensors, open_tensors, validate_shapes


class ModelDirectory:
    """A model on disk. The constructor reads the config and does not need the weight files.

    Attributes:
        layout: The module that implements the directory's layout, `hf` or `mistral`.
        stored_config: The contents of config.json or params.json.
        config: The parsed form of `stored_config`.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        layouts = [layout for layout in (hf, mistral) if (path / layout.CONFIG_FILE).is_file()]
        if not layouts:
            raise ModelError(
                f"{path} is not a model directory: it has no {hf.CONFIG_FILE} or "
                f"{mistral.CONFIG_FILE}."
            )
        # Mistral publishes both layouts in one repository, and users download the weights of only
        # one. Prefer the layout whose weights are present.
        self.layout = max(layouts, key=lambda layout: layout.list_weight_files(path)[0].is_file())
        config_path = path / self.layout.CONFIG_FILE
        self.stored_config = read_json(config_path)
        try:
            self.config = self.layout.parse_config(self.stored_config)
        except KeyError as error:
            raise ModelError(f"{config_path} is missing the field {error}.") from None
        except (ModelError, TypeError) as error:
            raise ModelError(f"{config_path}: {error}") from None

    def list_weight_files(self) -> list[Path]:
        """Return the paths of the weight files. Raises `ModelError` if one is missing."""
        paths = self.layout.list_weight_files(self.path)
        for path in paths:
            if not path.is_file():
                raise ModelError(
                    f"{path} is missing. Only safetensors weights are supported, because .bin and "
                    ".pth files can execute code. `random_init: true` needs no weights."
                )
        return paths

    def load_weights(self) -> Tensors:
        """Return lazy native tensors, validated against `config.get_weight_shapes()`."""
        stored: Tensors = {}
        for path in self.list_weight_files():
            stored |= open_tensors(path)
        tensors = self.layout.from_stored(stored, self.config)
        tensors = drop_tied_output(tensors, self.config, self.path)
        return validate_shapes(tensors, self.config.get_weight_shapes(), self.path)

    def write(self, output_directory: Path, weights: Tensors) -> None:
        """Write native `weights` with this model's layout and config.

        The vocabulary size and the tying of the embeddings are updated to match `weights`.
        """
        vocab_size = weights["tok_embeddings.weight"].shape[0]
        stored_config = self.stored_config | {"vocab_size": vocab_size}
        if self.config.tie_embeddings and "output.weight" in weights:
            stored_config[self.layout.TIED_EMBEDDINGS_KEY] = False
        stored = self.layout.to_stored(weights, self.config)
        self.layout.write_model(output_directory, stored_config, stored)


def drop_tied_output(tensors: Tensors, config: ModelConfig, path: Path) -> Tensors:
    """Remove a tied `output.weight` from `tensors` in place, and return `tensors`.

    If the embeddings are absent, the output weight becomes them. `path` is used in error messages.
    """
    if config.tie_embeddings and "output.weight" in tensors:
        output_weight = tensors.pop("output.weight")
        embeddings = tensors.setdefault("tok_embeddings.weight", output_weight)
        if not torch.equal(embeddings.read(), output_weight.read()):
            raise ModelError(
                f"{path} stores an output layer that differs from the embeddings, but the model "
                "ties them. Set tie_word_embeddings to false in the model's config."
            )
    return tensors
