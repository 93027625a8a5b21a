"""The part of a study's source that its tables depend on: all but what only draws, judges or explains them."""

import ast
from functools import cache

AFTER_MEASURING = {"Results", "Axes", "Block", "Chart", "Table", "Note", "Figure", "Panels", "Claim"}
"""A function with one of these in its signature works on finished tables, unless it also takes a `Context`."""
SELF_DESCRIPTION = {"title", "measures", "claims"}
DECORATING = {"judging", "citing"}
"""Methods that return their study with other claims or captions."""


@cache
def measuring_code(source: bytes) -> bytes:
    """A text that stays the same when a caption, a figure, a claim, a docstring or a comment is edited.

    When in doubt it keeps a definition: whatever the remaining code mentions by name stays.
    """
    tree = ast.parse(source)
    used = _mentions(tree)
    statements = list(_statements(_Bare().visit(tree)))
    optional = {node: name for node in statements if (name := _optional_name(node, used))}
    kept = [node for node in statements if node not in optional]
    for node in kept:  # The list grows as it is read.
        mentioned = _mentions(node)
        needed = [other for other, name in optional.items() if name in mentioned]
        kept += needed
        for other in needed:
            del optional[other]
    return "\n".join(ast.dump(node) for node in statements if node not in optional).encode()


class _Bare(ast.NodeTransformer):
    """Drops docstrings, and the calls that only decorate a study."""

    def visit_Expr(self, node: ast.Expr) -> ast.AST | None:
        return None if isinstance(node.value, ast.Constant) else self.generic_visit(node)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        if isinstance(node.func, ast.Attribute) and node.func.attr in DECORATING:
            return self.visit(node.func.value)
        return self.generic_visit(node)


def _statements(scope: ast.Module | ast.ClassDef) -> list[ast.stmt]:
    """Each class's head, each of its members, and each imported name, as a statement of its own."""
    statements: list[ast.stmt] = []
    for node in scope.body:
        if isinstance(node, ast.ClassDef):
            members, node.body = _statements(node), []
            statements += [
                node,
                *(member for member in members if _name(member) not in SELF_DESCRIPTION or _is_field(member)),
            ]
        elif isinstance(node, ast.ImportFrom):
            statements += [ast.ImportFrom(node.module, [alias], node.level) for alias in node.names]
        else:
            statements.append(node)
    return statements


def _is_field(node: ast.stmt) -> bool:
    """A dataclass may have a field with one of those names, and then its place among the others matters."""
    return isinstance(node, ast.AnnAssign) and node.value is None


def _optional_name(node: ast.stmt, used: set[str]) -> str | None:
    """The name of a definition that matters to the tables only if the module's measuring code mentions it."""
    name = _name(node)
    if isinstance(node, ast.FunctionDef):
        signature = _mentions(node.args) | (_mentions(node.returns) if node.returns else set())
        if signature & AFTER_MEASURING and "Context" not in signature:
            return name
    elif name and "Claim" in _mentions(node):
        return name
    # Other modules may use any public definition, and a name that this one never uses is there for them.
    is_local = isinstance(node, ast.Import | ast.ImportFrom) or (name.startswith("_") and not name.endswith("__"))
    return name if is_local and name in used else None


def _name(node: ast.stmt) -> str:
    match node:
        case ast.FunctionDef(name=name) | ast.Assign(targets=[ast.Name(id=name)]) | ast.AnnAssign(ast.Name(id=name)):
            return name
        case ast.Import(names=[alias]) | ast.ImportFrom(names=[alias]):
            return alias.asname or alias.name
    return ""


def _mentions(tree: ast.AST) -> set[str]:
    nodes = list(ast.walk(tree))
    names = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)}
    return names | {node.attr for node in nodes if isinstance(node, ast.Attribute)}
