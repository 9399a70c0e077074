"""The `code` reward, which runs a completion against its row's tests in the sandbox."""

import json
import math
import re
import textwrap
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from trimtab.core.text import excerpt
from trimtab.rewards.builtin import BuiltinConfig
from trimtab.rewards.calls import RewardError
from trimtab.rewards.code_asserts import AssertTests
from trimtab.rewards.code_blocks import last_code_block
from trimtab.rewards.code_listing import Outcomes, format_listing
from trimtab.rewards.code_names import forgiven_imports
from trimtab.rewards.code_syntax import defines, statements_of, with_body
from trimtab.rewards.code_tests import InputOutputTests, read_tests
from trimtab.rewards.final_answer import final_answer, strip_reasoning
from trimtab.sandbox.choose import require_sandbox
from trimtab.sandbox.launch import CodeResult, SandboxLimits, SandboxProgram

_MIB = 2**20
_MIN_MEMORY_MIB = 64
_NOT_RUN = "It did not run."
_DECIMAL = re.compile(r"[-+]?\d+\.(\d+)")
_FUTURE_IMPORT = re.compile(r"^from __future__ import [\w, ]+$", re.MULTILINE)
_PADDED_DECIMALS = 6
"""An expected number with this many decimals is compared by its value, even without a tolerance."""


class CodeReward:
    """Scores 1 if the completion's program passes all of the row's tests, and 0 otherwise."""

    def __init__(self, config: BuiltinConfig) -> None:
        config.allow_only(["memory_mib", "preamble", "tolerance", "unusable_rows"])
        self._key = config.key
        memory = config.args.get("memory_mib", SandboxLimits.memory_bytes // _MIB)
        if type(memory) is not int or not _MIN_MEMORY_MIB <= memory <= _MIB:
            raise config.error(
                "memory_mib", f"must be a whole number from {_MIN_MEMORY_MIB} to {_MIB}, not {memory!r}."
            )
        self._limits = SandboxLimits(seconds=config.time_limit, memory_bytes=memory * _MIB)
        self._preamble = config.args.get("preamble", "")
        if not isinstance(self._preamble, str) or (self._preamble and not statements_of(self._preamble)):
            raise config.error("preamble", f"must be Python code, not {self._preamble!r}.")
        tolerance = config.args.get("tolerance", 0)
        try:
            self._tolerance = float(str(tolerance))  # YAML reads 1e-6 as text.
        except ValueError:
            self._tolerance = math.nan
        if not 0 <= self._tolerance < 1:
            raise config.error("tolerance", f"must be a number from 0 to below 1, not {tolerance!r}.")
        if (unusable := config.args.get("unusable_rows", "error")) not in ("error", "drop"):
            raise config.error("unusable_rows", f"must be error or drop, not {unusable!r}.")
        self.drops_rows = unusable == "drop"

    def warm_up(self) -> None:
        require_sandbox(self._key)

    def check_row(self, columns: Mapping[str, Any]) -> str | None:
        """Return an error message if a row's tests are missing or broken."""
        try:
            read_tests(columns)
        except RewardError as error:
            problem = f"the reward code cannot use this row: {str(error).rstrip('.')}."
            return f"{problem} To leave out and count such rows, set the reward's args.unusable_rows to drop."
        return None

    async def __call__(
        self,
        completion: str,
        tests: Any = None,
        test: Any = None,
        test_list: Any = None,
        test_imports: Any = None,
        test_setup_code: Any = None,
        entry_point: Any = None,
        prompt: Any = None,
        input_output: Any = None,
        public_tests: Any = None,
        private_tests: Any = None,
        generated_tests: Any = None,
    ) -> dict[str, float | str]:
        columns = {"tests": tests, "test": test, "test_list": test_list, "entry_point": entry_point, "prompt": prompt}
        columns |= {"test_imports": test_imports, "test_setup_code": test_setup_code, "input_output": input_output}
        columns |= {"public_tests": public_tests, "private_tests": private_tests, "generated_tests": generated_tests}
        row_tests = read_tests(columns, self._tolerance)
        source = _program_of(completion)
        if isinstance(row_tests, InputOutputTests):
            outcomes = await self._run_pairs(source, row_tests)
        else:
            outcomes = await self._run_asserts(source, row_tests)
        passed = sum(reason is None for _, reason in outcomes)
        listing = format_listing(outcomes)
        return {"score": float(passed == len(outcomes)), "passed": passed / len(outcomes), "tests": listing}

    async def _run_pairs(self, source: str, tests: InputOutputTests) -> Outcomes:
        """Run the program once per pair. The expected output never leaves this process."""
        outcomes: Outcomes = []
        result = None
        program = SandboxProgram(source, prelude=f"{forgiven_imports(source, frozenset())}\n{self._preamble}")
        for given, expected in tests.pairs:
            label = f"input {excerpt(repr(given), 60)}"
            if result and result.limit == "time":  # Each of the other tests would probably take as long.
                outcomes.append((label, _NOT_RUN))
                continue
            limits = replace(
                self._limits, output_bytes=self._limits.output_bytes + 2 * len(expected.encode(errors="replace"))
            )
            result, _ = await require_sandbox(self._key).run_async(replace(program, stdin=given), limits)
            outcomes.append((label, _pair_failure(result, expected, self._tolerance)))
        return outcomes

    async def _run_asserts(self, source: str, tests: AssertTests) -> Outcomes:
        prelude = [self._preamble, tests.prelude]
        if tests.stub and tests.entry_point and defines(source, tests.entry_point):
            prelude.append(with_body(tests.stub))
        elif tests.stub:  # The completion is the function's body.
            body = source if source.lstrip("\n")[:1].isspace() else textwrap.indent(source, "    ")
            source = f"{tests.stub.rstrip()}\n{body}"
        prelude.insert(0, forgiven_imports("\n".join([*prelude, source]), tests.program_names))
        futures = re.findall(_FUTURE_IMPORT, "\n".join(prelude))  # They must come first.
        program = SandboxProgram(source, prelude="\n".join([*futures, *(_FUTURE_IMPORT.sub("", p) for p in prelude)]))
        result, report = await require_sandbox(self._key).run_async(program, self._limits, tests.payload)

        reasons: dict[int, str | None] = {}
        ending = _limit_failure(result) or "The tests were cut short."
        is_done = False
        for line in report.split("\n")[:-1]:
            match json.loads(line):
                case ["test", number, reason]:
                    reasons[number] = reasons.get(number) or reason
                case ["failed", reason]:
                    ending = reason
                case ["broken", reason]:
                    first = excerpt(tests.labels[0], 60)
                    raise RewardError(f"The tests that start with `{first}` fail whatever the program does. {reason}")
                case ["done"] if not result.limit:
                    ending, is_done = _NOT_RUN, True
        outcomes = [(label, reasons.get(number, ending)) for number, label in enumerate(tests.labels)]
        if not is_done and all(reason is None for _, reason in outcomes):
            outcomes.append(("the code after the last test", ending))
        return outcomes


def _program_of(completion: str) -> str:
    text = strip_reasoning(completion)
    tagged = final_answer(text)
    return last_code_block(text if tagged == text.strip() else tagged)  # A function's body needs its indentation.


def _limit_failure(result: CodeResult) -> str | None:
    return result.limit and f"The program was stopped at its limit of {result.limit}."


def _pair_failure(result: CodeResult, expected: str, tolerance: float) -> str | None:
    if not result.ok:
        last_line = result.stderr.strip().rpartition("\n")[2]
        return _limit_failure(result) or excerpt(last_line, 120) or f"It exited with status {result.returncode}."
    printed, wanted = _lines(result.stdout), _lines(expected)
    if len(printed) == len(wanted) and all(
        _is_same_line(*pair, tolerance) for pair in zip(printed, wanted, strict=True)
    ):
        return None
    return f"It printed {excerpt(repr(result.stdout), 100)}"


def _is_same_line(printed: str, wanted: str, tolerance: float) -> bool:
    if printed == wanted:
        return True
    words, wanted_words = printed.split(" "), wanted.split(" ")
    pairs = zip(words, wanted_words, strict=False)
    return len(words) == len(wanted_words) and all(a == b or _is_same_number(a, b, tolerance) for a, b in pairs)


def _is_same_number(printed: str, wanted: str, tolerance: float) -> bool:
    if not (number := _DECIMAL.fullmatch(wanted)):
        return False
    if not tolerance:
        return len(number[1]) >= _PADDED_DECIMALS and _without_padding(printed) == _without_padding(wanted)
    try:
        return math.isclose(float(printed), float(wanted), rel_tol=tolerance, abs_tol=tolerance)
    except ValueError:
        return False


def _without_padding(number: str) -> str:
    return number.rstrip("0").removesuffix(".") if "." in number else number


def _lines(output: str) -> list[str]:
    """Ignore spaces at the ends of lines, and empty lines at the end, as programming contests do."""
    return [line.rstrip() for line in output.rstrip().split("\n")]
