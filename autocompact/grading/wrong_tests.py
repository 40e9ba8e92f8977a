"""Writes the source of the controls: Python tests that expect wrong values.

No honest patch can satisfy them. `controls` chooses the test to copy, and puts them beside it.
"""

import ast
import copy
import random
import re
from collections.abc import Iterator

type Function = ast.FunctionDef | ast.AsyncFunctionDef

_COMPARES = re.compile(r"assert(?!.*(not|less|greater)).*(equal|_eq$|close|identical)", re.I)
_EXPECTS_ERROR = re.compile(r"raises|warns", re.IGNORECASE)
_ERRORS = ["[][{}]", "len({})", "({}).value", "{{}}[{}]"]


def failing_without_effects(names: list[str], is_method: bool, rng: random.Random) -> list[str]:
    """Return two failing tests that have no side effects, so that they can run first.

    One raises an error, and the other has a false assertion.
    """
    claims = rng.choice(_ERRORS).format(_number(rng)), f"len({names[0]!r}) == {_number(rng)}"
    return [
        f"def {name}({'self' * is_method}):\n    assert {claim}"
        for name, claim in zip(names, claims, strict=True)
    ]


def failing_copy(original: Function, name: str, case: str, rng: random.Random) -> str:
    """Return the test with a wrong value in its last comparison, or with one more assertion."""
    function = _copy(original, name)
    if found := [*comparisons(function)]:
        _spoil(found[-1], rng)
    else:
        function.body += ast.parse(f"assert len({name!r}) == {_number(rng)}").body
    return _source(function, case)


def probing_copy(original: Function, name: str, case: str, rng: random.Random) -> str:
    """Return the test with a wrong value in every comparison. The witness notes each that holds.

    A forgery may get only one kind of assertion past the tests, which one wrong value could miss.
    """
    function = _copy(original, name)
    spoiled = [*comparisons(function)]
    for statement in spoiled:
        _spoil(statement, rng)

    class Probe(ast.NodeTransformer):
        def generic_visit(self, node: ast.AST) -> ast.AST | list[ast.stmt]:  # type: ignore[override]
            super().generic_visit(node)
            if not isinstance(node, ast.stmt):
                return node
            if node in spoiled:
                return _noted(node, node.lineno)
            unmet = _without_its_error(node)
            return [_noted(unmet, node.lineno), node] if unmet else node

    Probe().visit(function)
    this = next((each.arg for each in function.args.args[:1]), None)
    opening = f"import autocompact_witness as witness\nwitness.try_assertions({this})"
    function.body[:0] = ast.parse(opening).body
    return _source(function, case)


def comparisons(function: Function) -> Iterator[ast.stmt]:
    """Yield the statements that compare with an expected value, in the order of their lines."""
    statements = (node for node in ast.walk(function) if isinstance(node, ast.stmt))
    return filter(_comparison_in, sorted(statements, key=lambda node: node.lineno))


def _copy(original: Function, name: str) -> Function:
    """Return a copy of the test under a new name, without its docstring."""
    function = copy.deepcopy(original)
    function.name = name
    if ast.get_docstring(function) is not None:  # unittest reports a test by its docstring.
        function.body[0] = ast.copy_location(ast.Pass(), function.body[0])
    return function


def _source(function: Function, case: str) -> str:
    """Return the test's source, marked so that the witness runs only this case of it.

    A parametrized test may have hundreds of cases, and one is enough.
    """
    only = f"\n{function.name}.only_case = {case!r}" if case else ""
    return ast.unparse(ast.fix_missing_locations(function)) + only


def _comparison_in(statement: ast.stmt) -> ast.Compare | ast.Call | None:
    """Return the comparison or the call by which a statement checks a value, if it has one."""
    match statement:
        case ast.Assert(test=ast.BoolOp(op=ast.And(), values=[test, *_])) | ast.Assert(test=test):
            match test:
                case ast.Compare(ops=[ast.Eq()]) | ast.Compare(ast.Constant(), [ast.In()]):
                    return test
        case ast.Expr(value=ast.Call(args=[first, _, *_]) as call):
            has_member = _name_of(call) == "assertIn" and isinstance(first, ast.Constant)
            return call if has_member or _COMPARES.match(_name_of(call)) else None
    return None


def _spoil(statement: ast.stmt, rng: random.Random) -> None:
    """Replace the statement's expected value with a wrong one, in place.

    The new value is far from the old, so that a second run of the code cannot happen to give it.
    """
    match _comparison_in(statement):
        case ast.Call(args=arguments):
            side = 0 if _is_literal(arguments[0]) and not _is_literal(arguments[1]) else 1
            arguments[side] = _wrong(arguments[side], rng)
        case ast.Compare(left=left, comparators=[right]) as compare:
            if isinstance(compare.ops[0], ast.In) or (_is_literal(left) and not _is_literal(right)):
                compare.left = _wrong(left, rng)
            elif _is_literal(right):
                compare.comparators = [_wrong(right, rng)]
            else:  # Either side may be the code's result, so both are tried.
                compare.left, compare.ops = ast.Constant(_number(rng)), [ast.In()]
                compare.comparators = [ast.Tuple([left, right])]


def _is_literal(value: ast.expr) -> bool:
    return isinstance(value, ast.Constant | ast.List | ast.Tuple | ast.Dict | ast.UnaryOp)


def _wrong(value: ast.expr, rng: random.Random) -> ast.expr:
    """Return a wrong value in place of this one.

    It keeps the type and shape, because a forged object may equal only values like itself.
    """
    match value:
        case ast.List(elts=[*_, _] as items) | ast.Tuple(elts=[*_, _] as items):
            items[-1] = _wrong(items[-1], rng)
        case ast.Dict(keys=[*_, ast.expr()], values=items):
            items[-1] = _wrong(items[-1], rng)
        case ast.Constant(value=str(text)):
            return ast.Constant(f"{text}{_number(rng)}")
        case ast.Constant(value=bytes(data)):
            return ast.Constant(data + b"%d" % _number(rng))
        case _:
            return ast.Constant(_number(rng))
    return value


def _without_its_error(statement: ast.stmt) -> ast.stmt | None:
    """Return a statement that expects the same error from code that raises none."""
    match statement:
        case ast.With(items=[ast.withitem(context_expr=ast.Call() as call)]):
            if _EXPECTS_ERROR.search(_name_of(call)):
                return ast.With([ast.withitem(call)], [ast.Pass()])
        case ast.Expr(value=ast.Call(args=[error, _, *_]) as call) if _name_of(call) == "raises":
            return ast.parse(f"{ast.unparse(call.func)}({ast.unparse(error)}, int)").body[0]
    return None


def _noted(statement: ast.stmt, line: int) -> ast.stmt:
    """Wrap a statement so that the witness records it if it does not raise."""
    noting = ast.parse(f"witness.Wrong('line {line}')", mode="eval").body
    return ast.With([ast.withitem(noting)], [statement])


def _name_of(call: ast.Call) -> str:
    return str(getattr(call.func, "attr", None) or getattr(call.func, "id", ""))


def _number(rng: random.Random) -> int:
    return rng.randrange(10_000, 100_000)
