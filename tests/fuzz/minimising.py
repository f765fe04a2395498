"""Cuts a failing case down, for as long as it fails in the same way."""

import ast
import copy
import textwrap
from dataclasses import replace

from fuzz.drafts import make_case
from fuzz.memory import Array


def minimise(case, still_fails):
    while True:
        before = case
        for simplifications in (_without_a_statement, _with_a_plainer_expression, _with_plainer_arguments):
            position = 0
            while position < len(candidates := list(simplifications(case))):
                if still_fails(candidates[position]):
                    case = candidates[position]
                else:
                    position += 1
        if case == before:
            return case


def _edited(case, number, edit):
    """The case with an edit to the node of this number, and without the assignments that nothing reads any more."""
    tree = ast.parse(case.source)
    target = list(ast.walk(tree))[number]

    class Editor(ast.NodeTransformer):
        def visit(self, node):
            return edit(node) if node is target else self.generic_visit(node)

    (function,) = Editor().visit(tree).body
    while _drop_unread(function):
        pass
    for node in ast.walk(function):
        if getattr(node, "body", None) == []:
            node.body = [ast.Pass()]
    return make_case(textwrap.indent(ast.unparse(function.body), "    "), case.arguments, case.options)


def _drop_unread(function):
    read = {node.id for node in ast.walk(function) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)}

    def is_unread(line):
        is_named = isinstance(line, ast.Assign) and isinstance(line.targets[0], ast.Name)
        return is_named and line.targets[0].id not in read and "atomic_" not in ast.unparse(line)

    blocks = [
        node
        for node in ast.walk(function)
        if isinstance(node, ast.stmt) and any(map(is_unread, getattr(node, "body", ())))
    ]
    for block in blocks:
        block.body = [line for line in block.body if not is_unread(line)]
    return bool(blocks)


def _without_a_statement(case):
    for number, node in enumerate(ast.walk(ast.parse(case.source))):
        is_definition = isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Name)
        if isinstance(node, ast.stmt) and not is_definition and not isinstance(node, ast.FunctionDef | ast.Pass):
            yield _edited(case, number, lambda _: None)
        if isinstance(node, ast.With | ast.For):
            yield _edited(case, number, lambda block: block.body)


def _with_a_plainer_expression(case):
    for number, node in enumerate(ast.walk(ast.parse(case.source))):
        if isinstance(node, ast.keyword) and node.arg in ("where", "fill"):
            yield _edited(case, number, lambda _: None)
        parts = []
        if isinstance(node, ast.BinOp) and not isinstance(node.op, ast.MatMult):
            parts = [node.left, node.right]
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("emmy.where", "emmy.maximum", "emmy.minimum"):
            parts = node.args[-2:]
        for part in parts:
            if not isinstance(part, ast.Constant):
                yield _edited(case, number, lambda _, part=part: copy.deepcopy(part))


def _with_plainer_arguments(case):
    for name in case.options.keys() - {"target"}:
        yield replace(case, options={key: value for key, value in case.options.items() if key != name})
    for name, value in case.arguments.items():
        if isinstance(value, Array) and value != value.dense():
            yield replace(case, arguments={**case.arguments, name: value.dense()})
