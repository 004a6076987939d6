"""The templates and the warning codes that a source file holds, found in its syntax tree."""

import ast
import functools
from pathlib import Path

import trainmark

SOURCE = Path(trainmark.__file__).parent
UNTRANSLATABLE = "PLAIN TEXT:"
# These take a code, and then prose. A function that `_check` decorates returns prose.
_CODED = {"Diagnostic", "HostDiagnostic", "grouped", "_check", "_add_error"}
_FUNCTIONS = (ast.FunctionDef, ast.Lambda)


def codes_in(file):
    return _scan(file)[0]


def templates_in(file):
    return _scan(file)[1]


@functools.cache
def _scan(file):
    module, codes, templates = ast.parse(file.read_text()), set(), set()

    def visit(node, scopes):
        if isinstance(node, ast.FunctionDef):
            scopes = [node, *scopes]
            if any(_name(each) == "_check" for each in node.decorator_list):
                templates.update(text for each in _returned(node) for text in _texts(each, scopes))
        name, arguments = _name(node), getattr(node, "args", [])
        if name in _CODED and arguments:
            codes.update(filter(None, _texts(arguments[0], scopes)))
            prose = arguments[1:3] + [each.value for each in node.keywords if each.arg in ("cause", "remedy")]
        else:
            places = {
                "msg": slice(1),
                "say": slice(1),
                "join": slice(1),
                "Unread": slice(1, 2),
                "RunFailure": slice(1, 2),
            }
            prose = arguments[places[name]] if name in places else []
        templates.update(text for each in prose for text in _texts(each, scopes) if text)
        if name in ("msg", "say", "join"):  # a value that is a sentence is translated too
            values = (text for each in arguments[1:] for text in _texts(each, scopes))
            templates.update(text for text in values if text.endswith((".", ".'", '."')))
        for child in ast.iter_child_nodes(node):
            visit(child, scopes)

    visit(module, [module])
    return codes, templates


def _name(node):
    """Of the function that is called, if this is a call of no string's method."""
    if not isinstance(node, ast.Call):
        return None
    name = getattr(node.func, "id", None) or getattr(node.func, "attr", None)
    return None if name == "join" and isinstance(node.func, ast.Attribute) else name


def _texts(node, scopes, seen=()):
    """The constant strings that an expression may be, following the file's own names and functions."""
    sources = []
    match node:
        case ast.Constant(str(text)):
            yield text
        case ast.JoinedStr() | ast.BinOp() | ast.Call(ast.Attribute(attr="join" | "strip" | "format")):
            yield f"{UNTRANSLATABLE} {ast.unparse(node)}"
        case ast.IfExp(_, body, orelse):
            sources = [body, orelse]
        case ast.BoolOp(_, values) | ast.List(values) | ast.Tuple(values) | ast.Dict(_, values):
            sources = values
        case ast.Subscript(ast.Name() as table) | ast.Starred(table) | ast.NamedExpr(_, table):
            sources = [table]
        case ast.Name(name) | ast.Call(ast.Name(name)) if name not in seen:
            seen = (*seen, name)
            sources = next(filter(None, (list(_bound(name, scope)) for scope in scopes)), [])
            if function := next((each for each in sources if isinstance(each, ast.FunctionDef)), None):
                sources, scopes = _returned(function), [function, *scopes]
    for source in sources:
        yield from _texts(source, scopes, seen)


def _own_nodes(scope):
    for child in ast.iter_child_nodes(scope):
        yield child
        if not isinstance(child, _FUNCTIONS):
            yield from _own_nodes(child)


def _returned(function):
    return [node.value for node in _own_nodes(function) if isinstance(node, ast.Return)]


def _bound(name, scope):
    for node in _own_nodes(scope):
        match node:
            case ast.Assign([ast.Name(target)], value) | ast.NamedExpr(ast.Name(target), value) if (
                target == name
            ):
                yield value
            case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)):
                yield from (b for a, b in zip(targets, values, strict=False) if getattr(a, "id", "") == name)
            case ast.AugAssign(ast.Name(target), operator, ast.JoinedStr() | ast.Constant() as value) if (
                target == name
            ):
                yield ast.BinOp(node.target, operator, value)
            case ast.FunctionDef(target) if target == name:
                yield node
