"""Write docs/reference.md from the source: `python docs/make_reference.py`."""

import ast
from collections.abc import Iterator
from pathlib import Path

import carom

PAGE = Path(__file__).with_name("reference.md")
_SOURCE = Path(carom.__file__).parents[1]
_OPENING = """# Reference

Every public name, as `carom.NAME`. `python docs/make_reference.py` writes this page from the source.
The built-in parts, such as `carom.parts.NGI`, are listed with their arguments under [methods](methods.md).
`carom.CaromError` is the `ValueError` that bad input raises.
"""


def _definition(module: str, name: str) -> ast.stmt:
    tree = ast.parse((_SOURCE / f"{module.replace('.', '/')}.py").read_bytes())
    for node in tree.body:
        if getattr(node, "name", None) == name:
            return node
    imports = [node for node in tree.body if isinstance(node, ast.ImportFrom)]
    return next(_definition(node.module or "", name) for node in imports if name in [each.name for each in node.names])


def _signature(function: ast.FunctionDef) -> str:
    result = f" -> {ast.unparse(function.returns)}" if function.returns else ""
    if any(ast.unparse(decorator).endswith("property") for decorator in function.decorator_list):
        return function.name + result.replace(" ->", ":")
    arguments = ast.unparse(function.args).removeprefix("self").removeprefix("cls").removeprefix(", ")
    return f"{function.name}({arguments}){result}"


def _members(cls: ast.ClassDef) -> Iterator[str]:
    for node in cls.body:
        if isinstance(node, ast.AnnAssign):
            yield f"{ast.unparse(node.target)}: {ast.unparse(node.annotation)}"
        elif isinstance(node, ast.FunctionDef) and (node.name[0] != "_" or node.name in ("__init__", "__call__")):
            yield _signature(node)


def _entry(name: str, module: str) -> str:
    node = _definition(module, name)
    assert isinstance(node, ast.ClassDef | ast.FunctionDef)
    if isinstance(node, ast.FunctionDef):
        lines = [_signature(node)]
    else:
        bases = ", ".join(map(ast.unparse, node.bases))
        lines = [f"class {name}({bases})" if bases else f"class {name}", *(f"    {each}" for each in _members(node))]
    summary = " ".join((ast.get_docstring(node) or "").partition("\n\n")[0].split())
    return "\n".join([f"## {name}", "", summary, "", "```text", *lines, "```", ""])


def page() -> str:
    entries = [_entry(name, carom._HOMES[name]) for name in sorted(carom._HOMES, key=lambda name: (name.lower(), name))]
    return "\n".join([_OPENING, *entries])


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
