"""What the passes that emit our ops share: they act on one target, and advise on the others."""

from collections.abc import Callable, Collection

from opweld.onnx.graph.rewriting import Editor, Rule, rewrite
from opweld.onnx.model import OnnxModel
from opweld.passes import PassContext, Target

TARGET: Target = "onnxruntime"


def fuse(
    model: OnnxModel,
    context: PassContext,
    rule: Callable[[Editor], Rule],
    only_with: Collection[str] = (),
) -> None:
    if context.target == TARGET:
        rewrite(model.ir_model, context, rule, only_with=only_with, once=True)
        return
    trial = PassContext(TARGET, context.options)
    fuse(model.copy(), trial, rule, only_with)
    if trial.rewrites:
        what = next(iter(trial.rewrites)).removesuffix(" fused")
        context.note(f"--target {TARGET} would fuse more, with a library: the model's {what}.")
