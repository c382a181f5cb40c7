"""An ONNX model while it is rewritten."""

import dataclasses
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Self

from opweld.backend import Signature, Source
from opweld.kernels.libraries import install
from opweld.onnx.graph import nodes, purity
from opweld.onnx.io.loading import ModelFile
from opweld.onnx.io.saving import checker_complaint, write_model
from opweld.onnx.io.signature import SIGNATURE
from opweld.passes import Format


class OnnxModel(ModelFile):
    @property
    def format(self) -> Format:
        return "onnx"

    @property
    def tags(self) -> tuple[str, ...]:
        return ()

    @property
    def signatures(self) -> Mapping[str, Signature]:
        return {SIGNATURE: self.signature}

    def op_counts(self) -> Mapping[str, int]:
        """`Constant` nodes are data, like initializers, so moving one there saves nothing."""
        return Counter(
            f"{node.domain}::{node.op_type}" if node.domain else node.op_type
            for root in nodes.root_graphs(self.ir_model)
            for node in root.all_nodes()
            if nodes.standard_op(node) != "Constant"
        )

    def random_outputs(self, signature: str) -> Mapping[str, str]:
        causes = purity.random_outputs(self.ir_model)
        parts = ("", "/keys", "/values", "/shapes")
        return {
            name + part: cause
            for name, cause in causes.items()
            for part in parts
            if name + part in self.signature.outputs
        }

    def copy(self) -> Self:
        """Shares the tensors, which no pass changes."""
        return dataclasses.replace(self, ir_model=self.ir_model.clone(), notes=list(self.notes))

    def prune(self) -> None:
        nodes.prune(self.ir_model)

    def save(self, folder: Path) -> Source:
        path = write_model(self.ir_model, folder, self.had_external_data, self.maps)
        if any(op.startswith(f"{nodes.OWN_DOMAIN}::") for op in self.op_counts()):
            install("onnx", folder)
        if complaint := self.passes_checker and checker_complaint(path):
            # The model passed when it was loaded, so the pipeline should look for a pass at fault.
            raise ValueError(f"it does not pass onnx.checker: {complaint}")
        return Source("onnx", path)
