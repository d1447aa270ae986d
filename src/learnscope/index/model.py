"""The model of an open index: loaded on first use, and verified against the manifest."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from learnscope.data.examples import Example
from learnscope.errors import LearnscopeError
from learnscope.gradients.sketch import Sketcher
from learnscope.index.reader import MODEL_INPUT, IndexReader
from learnscope.index.sketching import load_sketcher
from learnscope.models.base import ModelWrapper
from learnscope.models.load import ModelSource, load_model
from learnscope.objectives.encoding import RowEncoder
from learnscope.settings.index import IndexSettings
from learnscope.storage.migrations import describe_difference
from learnscope.storage.relocation import is_missing_path


@dataclass
class IndexModelLoader:
    reader: IndexReader
    settings: IndexSettings
    model_override: ModelWrapper | None
    reference: ModelSource | None = None
    _is_verified: bool = False
    _sketcher: Sketcher | None = None

    @cached_property
    def encoder(self) -> RowEncoder:
        """The rows' encoder. It does not verify `model_override`: use `get_model` for that."""
        if self.model_override is not None:
            return RowEncoder(self.model_override, self.settings, self.reference)
        manifest = self.reader.manifest
        if manifest.model is None:
            raise LearnscopeError(
                f"{self.reader.directory} was built from an in-memory model. Pass it to "
                "`open_index`, or pass a saved copy as --model."
            )
        if is_missing_path(manifest.model):
            raise LearnscopeError(
                f"The index's model is no longer at {manifest.model}. Pass --model."
            )
        multimodal = any(".language_model." in name for name in manifest.layers)
        model = load_model(manifest.model, device=self.settings.device, multimodal=multimodal)
        return self._verify_fingerprint(RowEncoder(model, self.settings))

    def get_model(self) -> ModelWrapper:
        return self._verify_fingerprint(self.encoder).model

    def get_sketcher(self, examples: Sequence[Example] = ()) -> Sketcher:
        """Return the sketcher. The index stores no tensors, so `examples` verify a custom model."""
        model, reader = self.get_model(), self.reader
        if self._sketcher is not None:
            return self._sketcher
        if model.kind != "custom":
            examples = self.encoder.encode([reader.read_first_usable_record()])
        sketcher = load_sketcher(self.encoder, self.settings, reader.directory, examples)
        self._sketcher = sketcher if examples else None  # it is unverified without them
        return sketcher

    def _verify_fingerprint(self, encoder: RowEncoder) -> RowEncoder:
        name, expected = encoder.model.source_name, self.reader.manifest.fingerprint
        if self._is_verified and name:  # an in-memory model may have been trained since then
            return encoder
        if difference := describe_difference(MODEL_INPUT, expected, encoder.compute_fingerprint()):
            raise LearnscopeError(
                f"The {difference} of {name or 'this model'} differ from those that "
                f"{self.reader.directory} was built with. Use that model, or index again."
            )
        self._is_verified = True
        return encoder
