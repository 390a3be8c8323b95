"""Runs a page's Python blocks in order, and compares what each prints with the page.

A `text` block straight after a `python` block is its output. In it, `...` stands for any
text, spacing does not count, and a number may be off by one in its last decimal.
"""

import contextlib
import io
import re
from decimal import Decimal

EXAMPLE = re.compile(
    r"^```python\n(?P<code>.*?)^```\n(?:\n```text\n(?P<output>.*?)^```)?", re.M | re.S
)
DECIMAL = r"-?\d+\.\d*(?:e[-+]?\d+)?"


def agrees(printed, shown):
    numbers, pattern = [], ""
    for token in re.findall(rf"\.\.\.|{DECIMAL}|\w+|\S", shown):
        if token == "...":
            pattern += ".*?"
        elif re.fullmatch(DECIMAL, token):
            numbers.append(Decimal(token))
            pattern += rf"\s*(?<![-\d.])((?>{DECIMAL}))"
        else:
            pattern += rf"\s*{re.escape(token)}"
    match = re.fullmatch(rf"{pattern}\s*", printed, re.S)
    return match is not None and all(
        abs(Decimal(found) - number) <= 10.0 ** number.as_tuple().exponent * 1.001
        for found, number in zip(match.groups(), numbers, strict=True)
    )


def run_page(text, name):
    """Returns what is wrong with each example."""
    namespace, faults = {"__name__": __name__}, []
    for example in EXAMPLE.finditer(text):
        code, shown = example["code"], example["output"] or ""
        line = text.count("\n", 0, example.start("code"))
        with contextlib.redirect_stdout(io.StringIO()) as output:
            exec(compile("\n" * line + code, name, "exec"), namespace)
        if not agrees(printed := output.getvalue(), shown):
            faults.append(f"{name}:{line} prints\n{printed}but the page shows\n{shown}")
        elif not (printed or re.search(r"^ *(assert |gffn.check_neuron)", code, re.M)):
            faults.append(f"{name}:{line} neither prints nor asserts a result")
    return faults
