"""Every small change to a kernel's syntax tree, by fixed rules."""

import ast
import copy
import inspect
from collections.abc import Iterator
from typing import Any, NamedTuple

from . import kernels

_OPERATORS: dict[type, list[type]] = {
    **{ast.Add: [ast.Sub], ast.Sub: [ast.Add], ast.Mult: [ast.Div], ast.Div: [ast.Mult], ast.Pow: [ast.Mult]},
    **{ast.BitAnd: [ast.BitOr], ast.And: [ast.Or], ast.FloorDiv: [ast.Mod]},
    **{ast.Lt: [ast.LtE], ast.GtE: [ast.Gt], ast.Eq: [ast.LtE, ast.GtE], ast.NotEq: [ast.Gt]},
}
_NAMES = dict(sum="mean", mean="sum", amax="amin", any="all", maximum="minimum", rsqrt="sqrt", square="abs", exp="exp2")
_NAMES |= dict(tanh="sin", sigmoid="tanh", erfc="erf", float="bfloat16", zeros="empty", new_zeros="new_empty")
_NEEDLESS = {"float", "long", "to", "contiguous", "clone"}  # calls whose loss may leave a kernel that runs


class Mutant(NamedTuple):
    change: str
    functions: dict[str, Any]


def _changes(node: ast.AST) -> Iterator[ast.AST]:
    def having(**fields: Any) -> ast.AST:
        return type(node)(**dict(ast.iter_fields(node)) | fields)

    match node:
        case ast.BinOp(left, op, right):
            yield from (having(op=each()) for each in _OPERATORS.get(type(op), ()))
            yield from (left, right)
        case ast.BoolOp(op) | ast.AugAssign(op=op):
            yield from (having(op=each()) for each in _OPERATORS.get(type(op), ()))
        case ast.Compare(ops=[op]):
            yield from (having(ops=[each()]) for each in _OPERATORS.get(type(op), ()))
        case ast.UnaryOp(operand=operand):
            yield operand
        case ast.Constant(bool(value)):
            yield ast.Constant(not value)
        case ast.Constant(int(value)):
            yield from (ast.Constant(value + 1), ast.Constant(value - 1))
        case ast.Constant(float(value)):
            yield ast.Constant(value * 1.02 or 0.02)
        case ast.Attribute(attr=name) if name in _NAMES:
            yield having(attr=_NAMES[name])
        case ast.Call(ast.Attribute(value, name)) if name in _NEEDLESS:
            yield value
        case ast.If() | ast.IfExp():
            yield from (having(test=ast.Constant(each)) for each in (True, False))
        case ast.For(body=body):
            yield having(body=[*body, ast.Break()])
        case ast.Assign(targets, value):
            yield ast.Pass()
            yield ast.Assign(targets, ast.BinOp(value, ast.Mult(), ast.Constant(1.02)))


class _Replace(ast.NodeTransformer):
    def __init__(self, old: ast.AST, new: ast.AST) -> None:
        self._old, self._new = old, new

    def visit(self, node: ast.AST) -> Any:
        return self._new if node is self._old else self.generic_visit(node)


def mutants(op: str) -> Iterator[Mutant]:
    """Signatures stay as they are, since the dispatcher passes its own defaults."""
    defined = ast.parse(inspect.getsource(kernels)).body
    tree = ast.Module([each for each in defined if isinstance(each, ast.FunctionDef) and each.name.startswith(op)], [])
    for node in [node for function in tree.body for line in function.body for node in ast.walk(line)]:  # type: ignore[attr-defined]
        for new in _changes(node):
            own, old, changed = copy.deepcopy((tree, node, new))
            changed = ast.fix_missing_locations(ast.copy_location(changed, old))
            source, functions = ast.unparse(_Replace(old, changed).visit(own)), dict(vars(kernels))
            exec(source, functions)
            before, after = (" ".join(ast.unparse(each).split()) for each in (node, changed))
            yield Mutant(f"line {getattr(node, 'lineno', 0)}: {before:.70} -> {after:.70}", functions)
