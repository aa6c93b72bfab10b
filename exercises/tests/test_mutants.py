"""Mutation testing: a check rejects every change to its solution that changes the behavior."""

import ast
import copy
import re

import pytest

from exercises import solutions
from exercises.checks import find_fault

OPERATORS = ast.Add, ast.Sub, ast.Mult, ast.Div, ast.FloorDiv, ast.Pow
COMPARISONS = ast.Lt, ast.LtE, ast.Gt, ast.GtE, ast.Eq, ast.NotEq
RELATED_ATTRIBUTES = [
    {"minimum", "maximum"},
    {"sum", "mean", "median", "max"},
    {"exp", "log", "abs", "sqrt"},
    {"zeros", "ones", "randn"},
    {"randn_like", "rand_like", "zeros_like"},
    {"random", "normal"},
    {"Tanh", "ReLU", "Sigmoid", "Identity"},
    {"Parameter", "Buffer"},
    {"no_grad", "enable_grad"},
    {"actor", "critic"},
    {"total", "count"},
    {"log_probs", "advantages", "returns", "vex"},
    {"clip", "c1", "c2", "rho", "batch_size"},
]

# Patterns of the mutated lines that pass. Each computes what the solution computes.
EQUIVALENT_LINES = {
    2: [
        r"advantages = np.ones\(len\(rewards\)\)",  # every element is overwritten
        r"advantages = np.zeros\(len\(\w+\)\)",  # the arrays have one length
        r"for t in reversed\(range\(len\(\w+\)\)\):",
    ],
    3: [r".*\(values - returns\) \*\* 2.*", r".*\(np.mean\(returns\) - returns\) \*\* 2.*"],
    7: [r"self.count, self.total = .*", r".* = \(0, 0.0\)"],
    8: [r"return rng.random\(\) > rate"],  # a tie has probability 2⁻⁵³
    9: [r"z = \(mean - actions\) .*", r".*\.sum\(1\)"],  # z is squared, and has two dimensions
    10: [
        r".*zeros\(action_size\).detach\(\).*",
        r".*unbind\(1\)",
        r".*vexes, values.*",  # the order of the critic's two outputs is arbitrary
    ],
    11: [r".*\(batch.returns - values\) \*\* 2.*", r".*\(batch.vex - vexes\) \*\* 2.*"],
    12: [
        r"accepted, steps = .*",
        r"while len\(accepted\) != config.batch_size:",
        r".*\.detach\(\).*",  # under no_grad
        r".*mean\[0\] - log_std.*",  # the noise is symmetric
        r".*mean\[(0 - 1|-1)\].*",  # there is one row
        r"if not accepted or .*",  # the first step is accepted
        r".*(, vexes\)|informative\(vexes,|add\(vexes\)).*",  # a tensor of one element
    ],
}


def edit_node(node, **fields):
    edited = copy.copy(node)
    vars(edited).update(fields)
    return edited


def mutate_node(node, names):
    """Yield the replacements of one node of the syntax tree."""
    match node:
        case ast.BinOp() | ast.AugAssign():
            yield from (edit_node(node, op=op()) for op in OPERATORS)
            if isinstance(node, ast.BinOp):
                yield from (node.left, node.right)
                if not isinstance(node.op, ast.Add | ast.Mult):
                    yield edit_node(node, left=node.right, right=node.left)
        case ast.Compare():
            yield from (edit_node(node, ops=[op()]) for op in COMPARISONS)
        case ast.BoolOp():
            yield from (*node.values, edit_node(node, op=ast.And()))
        case ast.UnaryOp():
            yield node.operand
        case ast.IfExp():
            yield from (node.body, node.orelse)
        case ast.Constant(int() | float() as value):
            values = {0, value + 1, value - 1, 2 * value, 1.01 * value} - {value}
            yield from map(ast.Constant, values)
        case ast.Name(name, ast.Load()) if name in names:  # another variable, or a typical constant
            yield from (*map(ast.Name, sorted(names)), *map(ast.Constant, [0.2, 0.3, 0.5, 0.99]))
        case ast.Subscript(ctx=ast.Load()):
            yield node.value
            for op in ast.Add, ast.Sub:
                yield edit_node(node, slice=ast.BinOp(node.slice, op(), ast.Constant(1)))
        case ast.Attribute(attr=attribute):
            for group in (group for group in RELATED_ATTRIBUTES if attribute in group):
                yield from (edit_node(node, attr=other) for other in sorted(group))
        case ast.Call():
            yield from node.args
            if isinstance(node.func, ast.Attribute):
                yield node.func.value
            yield ast.Call(ast.Attribute(node, "detach"), [], [])
        case ast.Tuple(elts=items):
            for i in range(len(items) - 1):
                yield edit_node(node, elts=[*items[:i], items[i + 1], items[i], *items[i + 2 :]])
    if isinstance(node, ast.stmt) and not isinstance(node, ast.FunctionDef | ast.ClassDef):
        yield ast.Pass()
    if isinstance(node, ast.If | ast.IfExp | ast.While):
        yield edit_node(node, test=ast.UnaryOp(ast.Not(), node.test))


def mutate_tree(node, names=frozenset()):
    """Yield a copy of `node` for each single change in or below it."""
    if isinstance(node, ast.FunctionDef):
        stored = [x for x in ast.walk(node) if isinstance(getattr(x, "ctx", None), ast.Store)]
        names = {x.id for x in stored if isinstance(x, ast.Name)} | {x.arg for x in node.args.args}
    yield from mutate_node(node, names)
    for field, value in ast.iter_fields(node):
        if isinstance(value, ast.AST):
            for child in mutate_tree(value, names):
                yield edit_node(node, **{field: child})
        for i, item in enumerate(value if isinstance(value, list) else []):
            for child in mutate_tree(item, names):
                yield edit_node(node, **{field: [*value[:i], child, *value[i + 1 :]]})


@pytest.mark.parametrize("number", [1, 2, 3, 4, 5, 7, 8, 9, 10, 11, 12])
@pytest.mark.filterwarnings("ignore")
def test_only_equivalent_mutants_pass(number):
    tree = ast.parse(solutions.read_solution(number)[0])
    original = ast.unparse(tree)
    mutants = set(map(ast.unparse, mutate_tree(tree))) - {original}
    surviving_lines = []
    for code in mutants:
        try:
            answer = solutions.load_reference(number, code)
        except (AttributeError, TypeError):  # a mutated decorator fails in the definition
            continue
        if find_fault(number, answer) is None:
            new_lines = set(code.splitlines()) - set(original.splitlines())
            surviving_lines.append(" ".join(new_lines).strip())
    print(f"exercise {number}: {len(mutants)} mutants, {len(surviving_lines)} pass")
    patterns = EQUIVALENT_LINES.get(number, [])
    assert len(mutants) >= 15
    assert [x for x in surviving_lines if not any(re.fullmatch(p, x) for p in patterns)] == []
    assert [p for p in patterns if not any(re.fullmatch(p, x) for x in surviving_lines)] == []
