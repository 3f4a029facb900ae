"""Translate the Python parameter names in error and log messages to command-line options."""

import logging
from collections.abc import Collection, Iterable, Mapping
from contextlib import AbstractContextManager

from pseudodiff._errors import FunctionCall, LabelSelection, MessageParameter, Parameter, normalize_parameters
from pseudodiff._logs import filter_logs

# The parameters whose option is not the parameter name with hyphens.
RENAMED_OPTIONS = {
    "condition_key": "--condition",
    "rng": "--seed",
    "overwrite": "--force",
    "out": "--output",
    "adata": "INPUT",
}
FROM_SCRATCH = Parameter("init", None)
# The functions of `pseudodiff.tl` that have an equivalent command.
COMMANDS = {"pseudotime": "pseudodiff run INPUT"}


def translate_parameter_names(
    message: str, parameters: Iterable[str | MessageParameter], option_names: Collection[str]
) -> str:
    """Return `message` on one line, with each of its declared `parameters` in command-line syntax.

    `option_names` are the argparse destinations of the running subcommand. A parameter without an option is unchanged.
    """
    for parameter in normalize_parameters(parameters):
        translation = _translate_parameter(parameter, option_names)
        if translation is None:
            continue
        message = message.replace(str(parameter), translation)
        if isinstance(parameter, Parameter) and parameter.value is ...:
            message = message.replace(f"`{parameter.name}=`", translation)
    return " ".join(message.split())


def translate_log_messages(option_names: Collection[str]) -> AbstractContextManager[None]:
    """Create a context that translates each log record of the package, by the record's `parameters` attribute."""

    def translate_record(record: logging.LogRecord) -> bool:
        record.msg = translate_parameter_names(record.getMessage(), getattr(record, "parameters", ()), option_names)
        record.args = ()
        return True

    logging.basicConfig(format="%(message)s")
    return filter_logs(translate_record)


def _translate_parameter(parameter: MessageParameter, option_names: Collection[str]) -> str | None:
    """Return `parameter` in command-line syntax, or `None` if it has no equivalent."""
    match parameter:
        case Parameter():
            return _format_option(parameter, option_names)
        case LabelSelection():
            return _format_label_selection(parameter.column, parameter.label)
        case FunctionCall() if parameter.name in COMMANDS:
            options = [_format_option(keyword, option_names) or str(keyword) for keyword in parameter.keywords]
            return " ".join([COMMANDS[parameter.name], *options])
    return None


def _format_option(parameter: Parameter, option_names: Collection[str]) -> str | None:
    """Format `parameter` as an option with its value, if any. Return `None` if the subcommand has no such option."""
    if parameter == FROM_SCRATCH:
        return "--from-scratch"
    if parameter.name in RENAMED_OPTIONS:
        option = RENAMED_OPTIONS[parameter.name]
    elif parameter.name in option_names:
        option = "--" + parameter.name.replace("_", "-")
    else:
        return None
    value = parameter.value
    if value is ... or value is True:
        return option
    if isinstance(value, Mapping) and len(value) == 1:
        [(column, label)] = value.items()
        return f"{option} {_format_label_selection(column, label)}"
    return f"{option} {value!r}"


def _format_label_selection(column: str, label: object) -> str:
    return repr(f"{column}={label}")
