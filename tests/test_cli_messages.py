"""The translation of parameter names to command-line options, and the declarations that it depends on."""

import ast
import logging
import re
from pathlib import Path

import pytest

from pseudodiff._errors import FunctionCall, LabelSelection, Parameter
from pseudodiff.cli.arguments import build_parser
from pseudodiff.cli.messages import RENAMED_OPTIONS, translate_log_messages, translate_parameter_names

PACKAGE_DIRECTORY = Path(__file__).parents[1] / "pseudodiff"
LOG_METHODS = ("info", "warning", "error")
# `name`, `name=` or `name=value`
QUOTED_PARAMETER = re.compile(r"`(\w+)(=[^`]*)?`")
ROOT_CALL = FunctionCall("pseudotime", Parameter("root", {"day": "0"}))


@pytest.mark.parametrize(
    ("message", "parameters", "expected"),
    [
        ("Pass `spliced=` or `rng`, not `dask`.", ["spliced", "rng", "dask"], "Pass --spliced or --seed, not `dask`."),
        ("Omit `init=None`.", [Parameter("init", None)], "Omit --from-scratch."),
        ("Pass `overwrite=True`.", [Parameter("overwrite", True)], "Pass --force."),
        ("Got `time_key='day'`.", [Parameter("time_key", "day")], "Got --time-key 'day'."),
        (f"Call {ROOT_CALL}.", [ROOT_CALL], "Call pseudodiff run INPUT --root 'day=0'."),
        ("Run `pseudodiff.tl.lineages(adata)`.", [FunctionCall("lineages")], "Run `pseudodiff.tl.lineages(adata)`."),
        ("Pass {'day': '0'}.", [LabelSelection("day", "0")], "Pass 'day=0'."),
        ("No label '`root`'.\nCheck it.", [], "No label '`root`'. Check it."),
    ],
)
def test_only_declared_parameters_are_translated(message, parameters, expected):
    assert translate_parameter_names(message, parameters, {"spliced", "root", "time_key"}) == expected


def test_log_records_are_translated_within_context(caplog):
    logger = logging.getLogger("pseudodiff")
    with translate_log_messages({"root"}):
        logger.warning("Pass `root` for %d%% of cells.", 5, extra={"parameters": ["root"]})
        logger.warning("Undeclared `root`.")
    logger.warning("Pass `root`.", extra={"parameters": ["root"]})
    assert caplog.messages == ["Pass --root for 5% of cells.", "Undeclared `root`.", "Pass `root`."]


def get_option_names():
    """Return the names of the Python parameters that have a command-line option."""
    names = set(RENAMED_OPTIONS)
    for argv in (["run", "in.h5ad"], ["train", "-o", "out.safetensors"], ["demo"]):
        names |= set(vars(build_parser().parse_args(argv)))
    # `--reference` is a file to map onto, whereas the parameter `reference` is usually a control condition.
    return names - {"command", "reference"}


def iter_strings(node, assignments):
    """Yield the string literals in `node`, and in the values of the variables that it uses."""
    for child in ast.walk(node):
        if isinstance(child, ast.Constant) and isinstance(child.value, str):
            yield child.value
        elif isinstance(child, ast.Name):
            other_assignments = {name: values for name, values in assignments.items() if name != child.id}
            for value in assignments.get(child.id, []):
                yield from iter_strings(value, other_assignments)


def collect_assignments(statements):
    """Map each variable name to the expressions that `statements` assign to it."""
    assignments = {}
    for node in statements:
        if isinstance(node, ast.Assign | ast.AugAssign | ast.AnnAssign) and node.value is not None:
            for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                if isinstance(target, ast.Name):
                    assignments.setdefault(target.id, []).append(node.value)
    return assignments


def collect_imported_constants(module):
    """Map each name that `module` imports from the package to the expressions that its source module assigns to it."""
    constants = {}
    for node in module.body:
        if not isinstance(node, ast.ImportFrom):
            continue
        file = PACKAGE_DIRECTORY.parent.joinpath(*node.module.split(".")).with_suffix(".py")
        names = [alias.name for alias in node.names if alias.name.isupper()]
        if names and file.is_file():
            assignments = collect_assignments(ast.parse(file.read_text()).body)
            constants |= {name: assignments.get(name, []) for name in names}
    return constants


def is_message_call(node):
    if not isinstance(node, ast.Call):
        return False
    if isinstance(node.func, ast.Attribute):
        return node.func.attr in LOG_METHODS
    return ast.unparse(node.func) in ("InputError", "require_memory")


def find_undeclared_options(source, option_names):
    """Return the (line number, name) of each option that a message quotes in backticks but does not declare."""
    module = ast.parse(source)
    imported_constants = collect_imported_constants(module)
    undeclared = set()
    for function in (node for node in ast.walk(module) if isinstance(node, ast.FunctionDef)):
        assignments = imported_constants | collect_assignments([*module.body, *ast.walk(function)])
        for call in filter(is_message_call, ast.walk(function)):
            texts = [text for argument in call.args for text in iter_strings(argument, assignments)]
            quoted = {match[1] for text in texts for match in QUOTED_PARAMETER.finditer(text)}
            declarations = [keyword.value for keyword in call.keywords if keyword.arg in ("parameters", "extra")]
            declared = {name for declaration in declarations for name in iter_strings(declaration, assignments)}
            undeclared |= {(call.lineno, name) for name in (quoted & option_names) - declared}
    return sorted(undeclared)


@pytest.mark.parametrize(
    ("statement", "expected"),
    [
        ('raise InputError("Pass `root`.")', ["root"]),
        ('raise InputError(f"{count} cells. Pass `root=` or `layer`.", parameters=["root"])', ["layer"]),
        ('message = "Pass `root`."; logger.warning(message)', ["root"]),
        ('logger.warning("Pass `root`.", extra={"parameters": ["root"]})', []),
        ('raise InputError("Pass `root=3` or `copy`.", parameters=[Parameter("root", 3)])', []),
    ],
)
def test_scan_detects_undeclared_options(statement, expected):
    undeclared = find_undeclared_options(f"def check(): {statement}", {"root", "layer"})
    assert [name for _, name in undeclared] == expected


def test_messages_declare_the_options_they_name():
    option_names = get_option_names()
    undeclared = [
        f"{file.relative_to(PACKAGE_DIRECTORY)}:{line_number}: {name}"
        for file in sorted(PACKAGE_DIRECTORY.rglob("*.py"))
        for line_number, name in find_undeclared_options(file.read_text(), option_names)
    ]
    assert not undeclared, "\n".join(undeclared)
