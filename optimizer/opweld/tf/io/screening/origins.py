"""Follows a file name back to where it comes from.

A TF1 export feeds an asset's path straight to the op that reads it. A TF2 export goes a long way
round, and the way is open to anything else that writes the variable:

    fed path -> AssignVariableOp ... ReadVariableOp -> call -> function argument -> reader
"""

from collections.abc import Iterator, Sequence
from functools import cached_property

from opweld.tf.io.screening.ops import may_hold_strings
from opweld.tf.io.screening.reach import MAIN, Program, Run, Scope, Site, functions_in, parse_tensor

_CALLS = ("PartitionedCall", "StatefulPartitionedCall")
_BRANCHES = ("If", "StatelessIf", "Case", "StatelessCase")
# The values of these ops' outputs are those of their first input.
_FORWARDERS = (
    *("Identity", "StopGradient", "Snapshot", "PlaceholderWithDefault", "Switch", "Enter"),
    *("Reshape", "ExpandDims", "Squeeze", "EnsureShape"),
)
_READS = ("ReadVariableOp", "ResourceGather", "ResourceGatherNd")
# Stands for a tensor that cannot be told. The trail ends at the node that uses it.
_NOWHERE = ":"

# What a run feeds, or else the node that makes the value.
Origin = str | Site


class Origins:
    def __init__(self, program: Program, runs: Sequence[Run]) -> None:
        self._program = program
        self._runs = runs

    def of_value(self, run: Run, site: Site, index: int) -> Iterator[Origin]:
        """All that an input of `site` may hold, through variables too."""
        for origin in self._of_input(run, site, index):
            if isinstance(origin, Site) and origin.node.op == "ReadVariableOp":
                yield from self._stored(self._variables(run, origin)) or [origin]
            else:
                yield origin

    def _stored(self, variables: set[bytes] | None) -> list[Origin]:
        stored: list[Origin] = []
        for run, writer, written in self._string_writers:
            if variables is None or written is None or variables & written:
                is_plain = writer.node.op == "AssignVariableOp"
                stored += self._of_input(run, writer, 1) if is_plain else [writer]
        return stored

    @cached_property
    def _string_writers(self) -> list[tuple[Run, Site, set[bytes] | None]]:
        return [
            (run, site, self._variables(run, site))
            for run in self._runs
            for site in run.sites
            if _may_write_strings(site)
        ]

    def _variables(self, run: Run, site: Site) -> set[bytes] | None:
        """The variables that `site` may be handed, or None if it could be any."""
        names = set()
        for origin in self._of_input(run, site, 0):
            if isinstance(origin, str) or origin.node.op != "VarHandleOp":
                return None
            if "shared_name" not in origin.node.attr or not origin.node.attr["shared_name"].s:
                return None
            names.add(origin.node.attr["shared_name"].s)
        return names

    def _of_input(self, run: Run, site: Site, index: int) -> Iterator[Origin]:
        pending = [(site, site.scope, _input(site, index))]
        seen = set()
        while pending:
            user, scope, reference = pending.pop()
            if (scope, reference) in seen:
                continue
            seen.add((scope, reference))
            name, output = parse_tensor(reference)
            node = self._program.nodes[scope].get(name)
            if reference == _NOWHERE:
                yield user
            elif scope is MAIN and (name, output) in run.feeds:
                yield run.feeds[name, output]
            elif scope is not MAIN and ":" not in reference:
                for caller in run.callers[scope]:
                    passed = _input(caller, self._position(caller, scope, reference))
                    pending.append((caller, caller.scope, passed))
            elif node is None:
                yield user
            elif sources := self._sources(maker := Site(scope, node), output):
                pending += [(maker, *source) for source in sources]
            else:
                yield maker

    def _position(self, caller: Site, function: str, argument: str) -> int | None:
        """Which of a caller's inputs becomes an argument. None for loops, which change it."""
        arguments = self._program.functions[function].signature.input_arg
        names = [each.name for each in arguments]
        if argument not in names or any(a.number_attr or a.type_list_attr for a in arguments):
            return None
        # A function handed on as another's attribute is called with who knows what.
        if any(value.func.attr for value in caller.node.attr.values()):
            return None
        if caller.node.op in _BRANCHES:
            return names.index(argument) + 1
        is_direct = caller.node.op == function and not any(functions_in(caller.node.attr.values()))
        return names.index(argument) if is_direct or caller.node.op in _CALLS else None

    def _sources(self, site: Site, output: int) -> list[tuple[Scope, str]]:
        """The tensors that an output merely passes on."""
        op = site.node.op
        if op in _FORWARDERS or op == "IdentityN":
            return [(site.scope, _input(site, output if op == "IdentityN" else 0))]
        if op in ("Pack", "Merge"):
            return [(site.scope, each) for each in site.node.input if not each.startswith("^")]
        if op not in _CALLS or "f" not in site.node.attr:
            return []
        sources: list[tuple[Scope, str]] = []
        for name in self._program.implementations(site.node.attr["f"].func.name):
            function = self._program.functions[name]
            results = function.signature.output_arg
            if output >= len(results) or any(r.number_attr or r.type_list_attr for r in results):
                return []
            sources.append((name, function.ret.get(results[output].name, _NOWHERE)))
        return sources


def _input(site: Site, index: int | None) -> str:
    inputs = [each for each in site.node.input if not each.startswith("^")]
    return inputs[index] if index is not None and index < len(inputs) else _NOWHERE


def _may_write_strings(site: Site) -> bool:
    op = site.node.op
    uses_variable = op.startswith("Resource") or op.endswith("VariableOp")
    return uses_variable and op not in _READS and may_hold_strings(site.node)
