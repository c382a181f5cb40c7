"""Folds constants, removes identities and merges duplicates, until nothing changes."""

import functools

from opweld.onnx.graph.rewriting import rewrite
from opweld.onnx.model import OnnxModel
from opweld.onnx.passes.cleanup.duplicates import MergeDuplicates
from opweld.onnx.passes.cleanup.folding import Allowance, FoldConstants
from opweld.onnx.passes.cleanup.identities import RemoveIdentities
from opweld.passes import PassContext


def run(model: OnnxModel, context: PassContext) -> None:
    allowance = Allowance(context.options["max_bytes"])
    fold = functools.partial(FoldConstants, allowance=allowance)
    rewrite(model.ir_model, context, RemoveIdentities, fold, MergeDuplicates)
