"""Check this installation, on this machine, against float64."""

import argparse
from collections import Counter

from latentkv import FORMATS
from latentkv._formats import INDEX_FORMATS, formats_of
from latentkv.cli import options as shared
from latentkv.cli.table import Output, Table
from latentkv.verify.checks import CHECKS, Finding, run_check

_FORMATS_A_TABLE = 8


def add_options(parser: argparse.ArgumentParser) -> None:
    shared.add_device(parser, "each")
    shared.add_format(parser, FORMATS)


def _verify(device: str, formats: list[str], output: Output) -> list[Finding]:
    findings = {}
    with output.progress(len(CHECKS) * len(formats)) as begin:
        for check in CHECKS:
            for format in formats:
                begin(f"{device}: {check}, {format}")
                findings[check, format] = run_check(check, format, device)

    def cell(finding: Finding) -> str:
        return finding.status if finding.error is None else f"{finding.error:.1e} {finding.status}"

    checks = [check for check in CHECKS if any(findings[check, format].status != "-" for format in formats)]
    rows = [[check, *(cell(findings[check, format]) for format in formats)] for check in checks]
    notes = [f"{check}, {format}: {finding.note}" for (check, format), finding in findings.items() if finding.note]
    kernels = dict.fromkeys(finding.kernel for finding in findings.values() if finding.kernel)
    title = f"{device}: worst relative error" + (f", on {', '.join(kernels)}" if kernels else "")
    output.table(Table(title, ["check", *formats], rows, range(1, len(formats) + 1), notes))
    return list(findings.values())


def run(options: argparse.Namespace) -> int:
    output = Output()
    findings = []
    for device in shared.devices(options):
        reason = shared.why_unusable(device)
        if reason:
            output.line(f"{device} was NOT checked: {reason}.")
            continue
        known = (*formats_of(device), *INDEX_FORMATS)
        formats = [format for format in dict.fromkeys(options.format) if format in known]
        for first in range(0, len(formats), _FORMATS_A_TABLE):
            findings += _verify(device, formats[first : first + _FORMATS_A_TABLE], output)
    if not options.device and not shared.gpus():
        output.line("No GPU was checked: this build of latentkv sees none.")

    counts = Counter(finding.status for finding in findings if finding.status != "-")
    passed = counts["ok"] > 0 and not counts["wrong"] and not counts["failed"]
    summary = ", ".join(f"{count} {status}" for status, count in counts.items()) or "nothing was checked"
    output.line(f"{'Passed' if passed else 'FAILED'}: {summary}.")
    return 0 if passed else 1
